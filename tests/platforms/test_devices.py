"""What every class of device must answer, and that no vendor's version is held against another's bar."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import pytest

from dsv2_platforms import Candidate, CustomCall, Device, Error, Requires, Sm, Status, describe, toolchain
from dsv2_platforms.custom_call import build
from dsv2_platforms.devices import PLATFORMS, acting_as, platform_named
from dsv2_platforms.errors import NotBuilt
from tests.platforms import toy
from tests.recorded import DEVICES, Card, Client


@pytest.mark.parametrize("name", [*PLATFORMS, "unheard_of"])
def test_every_platform_class(name):
    measure = platform_named(name).measure
    bare = Device(**{"platform": name, "name": "", **measure(SimpleNamespace(device_kind="Thing"))})
    assert bare.sm is None

    # Every attribute that could be mistaken for an SM version is there.
    tempting = Card("TPU v9.0", "9.0", 4, 1024, Client("API 9.0"))
    device = Device(**{"platform": name, "name": "", **measure(tempting)})
    assert device.sm == (Sm(9, 0) if name == "cuda" else None)
    assert device.cores > 0
    for bar in (Requires(min_sm=Sm(99, 0)), Requires(exact_sm=Sm(1, 0))):
        assert (bar.refusal(device) is not None) == (name == "cuda")
        assert "needs elsewhere" in replace(bar, platforms=("elsewhere",)).refusal(device)
    assert (Requires(min_tpu=99).refusal(device) is not None) == (name == "tpu")
    assert Candidate("picky", toy.portable, accepts=lambda _: "no").refusal(None, device) == "no"


def test_the_recorded_devices():
    found = {name: (each.platform, each.sm, each.gfx, each.tpu_generation) for name, each in DEVICES.items()}
    assert found["B200"] == ("cuda", Sm(10, 0), None, None)
    assert found["GB10"] == ("cuda", Sm(12, 1), None, None)
    assert found["MI300"] == ("rocm", None, "gfx942", None)
    assert found["TPU v5e"] == ("tpu", None, None, 5)
    assert found["unknown"] == ("abacus", None, None, None)
    assert describe(Card("Arc", "12.60", 1, 1, Client("sycl"))).sm is None


def test_this_cpu():
    device = describe(jax.devices("cpu")[0])
    assert (device.platform, device.sm) == ("cpu", None)
    assert device.cores >= 1 and device.memory > 2**28


@pytest.mark.parametrize("other", [9.0, (9, 0), "gfx942", 5])
def test_an_sm_version_is_ordered_against_nothing_else(other):
    assert Sm(8, 9) < Sm(9, 0) < Sm(10, 0) < Sm(12, 1)
    with pytest.raises(TypeError):
        sorted([Sm(9, 0), other])


def test_shared_memory_is_compared_to_the_byte():
    def needing(size):
        return Candidate("tiled", toy.portable, shared_memory=lambda _: size).refusal(None, DEVICES["L4"])

    assert needing(101_376) is None
    assert needing(102_400) == "needs 102,400 B of shared memory, and this device has 101,376 B"


@pytest.mark.parametrize("card", ["A100", "L4", "B200", "RTX 5090", "GB10"])
def test_a_card_acts_as_a_lesser_one(monkeypatch, card):
    lesser = DEVICES[card]
    monkeypatch.setenv("DSV2_AS_SM", str(lesser.sm))
    acting = describe(Card(f"Hopper for {card}", "9.0", 132, 232_448))
    assert (acting.sm, acting.shared_memory, acting.real_sm) == (lesser.sm, lesser.shared_memory, Sm(9, 0))
    assert acting.name == f"Hopper for {card} as SM {lesser.sm}"
    assert describe(Card(f"AMD for {card}", "gfx942", 304, 65_536, Client("rocm"))).sm is None


@pytest.mark.parametrize(
    ("card", "version", "reason"),
    [("H100", "89", "one of 8.0, 8.6"), ("A100", "12.0", "needs instructions"), ("L4", "8.0", "166,912 B of shared")],
)
def test_a_card_does_not_act_as_one_that_it_cannot_be(card, version, reason):
    with pytest.raises(Error, match=reason):
        acting_as(DEVICES[card], version)


def fake_tool(folder, name, version):
    (folder / "bin").mkdir(exist_ok=True)
    (path := folder / "bin" / name).write_text(f"#!/bin/sh\necho 'Cuda compilation tools, V{version}'\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(("version", "reason"), [(None, "ptxas was not found"), ("11.8.89", "is version 11.8.89")])
def test_ptxas_missing_or_too_old(signature, tmp_path, monkeypatch, version, reason):
    places = [fake_tool(tmp_path, "ptxas", version)] if version else []
    monkeypatch.setattr(toolchain, "_in_system", lambda program: places)
    monkeypatch.setattr(toolchain, "_in_wheels", lambda program: [])
    selection = toy.declare(Candidate("mosaic", toy.portable, Requires(tools=("ptxas",)))).select(signature)
    verdict = selection.verdicts["mosaic"]
    assert (selection.selected, verdict.status) == ("xla", Status.NOT_BUILT)
    assert reason in verdict.reason and "nvidia-cuda-nvcc-cu12" in verdict.reason


def test_nvcc_missing_or_newer_than_the_driver(tmp_path, monkeypatch):
    (source := tmp_path / "kernel.cu").touch()
    monkeypatch.setenv("DSV2_NVCC", str(tmp_path / "nvcc"))
    with pytest.raises(NotBuilt, match="the cuda12 extra has ptxas but no nvcc"):
        build(CustomCall(source, ()), DEVICES["H100"])
    monkeypatch.setenv("DSV2_NVCC", fake_tool(tmp_path, "nvcc", "13.0.88"))
    with pytest.raises(NotBuilt, match="install a CUDA 12 toolkit"):
        build(CustomCall(source, ()), replace(DEVICES["H100"], cuda_major=12))


@pytest.mark.parametrize(
    ("device", "old", "needed"),
    [
        ("A100", "12.2", "12.3"),
        ("H100", "12.4", "12.5"),
        ("B200", "12.6", "12.8"),
        ("RTX 5090", "12.6", "12.8"),
        ("GB10", "12.8", "12.9"),
    ],
)
def test_nvcc_too_old_for_the_card(tmp_path, monkeypatch, device, old, needed):
    (source := tmp_path / "kernel.cu").touch()
    monkeypatch.setenv("DSV2_NVCC", fake_tool(tmp_path, "nvcc", f"{old}.1"))
    with pytest.raises(NotBuilt, match=f"{needed} or later is needed: pip install"):
        build(CustomCall(source, ()), DEVICES[device])
