"""What a cached prompt does to the prefill rate."""

_FEWEST_TIMED_TOKENS = 32


def is_mostly_overhead(prompt_tokens: int, cached_tokens: int) -> bool:
    """With so few tokens left to read, their rate shows the fixed cost of a pass, and not the speed of prefill."""
    return cached_tokens > 0 and prompt_tokens - cached_tokens < _FEWEST_TIMED_TOKENS
