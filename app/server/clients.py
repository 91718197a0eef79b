"""What to paste into common clients. They name the model `default`, so they stay right when you serve another."""


def client_settings(url: str, context: int | None) -> dict[str, str]:
    """For a server with no key. Most clients insist on one, so they get a word."""
    window = f"\nmodel_context_window = {context}" if context else ""
    return {
        "any OpenAI client": f"Base URL  {url}/v1\nAPI key   none\nModel     default",
        "Claude Code": f"ANTHROPIC_BASE_URL={url}\nANTHROPIC_AUTH_TOKEN=none",
        "Codex": (
            f'# In ~/.codex/config.toml\nmodel = "default"\nmodel_provider = "redkiln"{window}\n'
            f'[model_providers.redkiln]\nname = "redkiln"\nbase_url = "{url}/v1"'
        ),
        "aider": f"aider --openai-api-base {url}/v1 --openai-api-key none --model openai/default",
    }
