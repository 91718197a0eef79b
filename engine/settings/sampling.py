"""How a reply is drawn. These settings go with each request, and no load depends on them."""

from typing import Annotated

import msgspec
from msgspec import Meta

from redkiln.engine.settings.declaration import About, Count, Share

PENALTY_WINDOW = 64
"""How many of the latest tokens the penalties look at, on both engines."""


class Sampling(msgspec.Struct, frozen=True, kw_only=True):
    """Applied in this order: penalties, top-k, top-p, min-p, temperature."""

    temperature: Annotated[
        float, Meta(ge=0, le=100), About("Sampling", "Higher is more varied. 0 always takes the likeliest token.")
    ] = 0.7
    top_k: Annotated[
        int, Meta(ge=0, le=2**24), About("Sampling", "Keeps this many of the likeliest tokens. 0 keeps all.")
    ] = 40
    top_p: Annotated[Share, About("Sampling", "Keeps the likeliest tokens that together have this probability.")] = 0.95
    min_p: Annotated[Share, About("Sampling", "Drops tokens under this share of the likeliest one's probability.")] = (
        0.05
    )
    repetition_penalty: Annotated[
        float,
        Meta(ge=0.01, le=100),
        About(
            "Sampling",
            "Above 1, makes each of the last 64 tokens less likely to come again. It divides a positive logit, and "
            "multiplies a negative one.",
        ),
    ] = 1.0
    presence_penalty: Annotated[
        float, Meta(ge=-100, le=100), About("Sampling", "Is subtracted from the logit of each of the last 64 tokens.")
    ] = 0.0
    seed: Annotated[
        Annotated[int, Meta(ge=0, lt=2**32 - 1)] | None,
        About("Sampling", "Repeats a reply on one engine, but not across engines.", auto="random"),
    ] = None
    max_tokens: Annotated[
        Count | None, About("Sampling", "Ends a reply after this many tokens.", auto="the rest of the context")
    ] = None
    stop: Annotated[
        tuple[Annotated[str, Meta(min_length=1)], ...],
        About("Sampling", "Ends the answer before any of these texts. Reasoning is not searched."),
    ] = ()
