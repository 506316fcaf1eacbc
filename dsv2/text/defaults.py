"""The stop tokens and sampling settings that a checkpoint's publisher recommends."""

from dataclasses import dataclass

from dsv2.config.fields import Fields
from dsv2.errors import Error
from dsv2.text.assets import Assets, as_list


@dataclass(frozen=True)
class GenerationDefaults:
    stop_tokens: tuple[int, ...] = ()
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0


def generation_defaults(assets: Assets | None) -> GenerationDefaults:
    """Greedy, unless `generation_config.json` turns sampling on or gives a temperature without turning it off."""
    settings = Fields((assets or Assets()).settings("generation_config"))
    try:
        stops = (Fields({"eos_token_id": token}) for token in as_list(settings.values.get("eos_token_id")))
        samples = settings.flag("do_sample", "temperature" in settings)
        if (top_p := settings.number("top_p", 1.0)) > 1:
            raise Error(f"top_p must be at most 1, not {top_p}.")
        return GenerationDefaults(
            stop_tokens=tuple(stop.integer("eos_token_id", least=0) for stop in stops),
            temperature=settings.number("temperature", 1.0, zero=True) if samples else 0.0,
            top_k=max(settings.integer("top_k", 0, least=-1), 0),
            top_p=top_p,
        )
    except Error as error:
        raise Error(f"generation_config.json: {error}") from None
