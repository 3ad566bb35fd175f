"""Real clients for a `Provider`. These take its address, so that another process can call them."""


def openai_options(url):
    """For `openai.OpenAI`, `openai.AsyncOpenAI` and `ChatOpenAI`."""
    return {"base_url": f"{url}/v1", "api_key": "test", "max_retries": 0}


def anthropic_options(url):
    """For `anthropic.Anthropic`, `anthropic.AsyncAnthropic` and `ChatAnthropic`."""
    return {"base_url": url, "api_key": "test", "max_retries": 0}


def chat_openai(url, model="gpt-4o-mini", **options):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model=model, **openai_options(url), **options)


def chat_anthropic(url, model="claude-sonnet-4-5", **options):
    from langchain_anthropic import ChatAnthropic

    return ChatAnthropic(model=model, **anthropic_options(url), **{"max_tokens": 1024, **options})


def pydantic_ai_model(url, model="gpt-4o-mini"):
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return OpenAIChatModel(model, provider=OpenAIProvider(openai_client=AsyncOpenAI(**openai_options(url))))
