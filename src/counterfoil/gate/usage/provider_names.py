"""Providers' names as OpenTelemetry's GenAI conventions have them."""

# What LangChain, Pydantic AI and Instructor call each. Names such as `openai` and `groq` need no change.
_SPELLINGS = {
    "aws.bedrock": "bedrock amazon_bedrock bedrock_converse bedrock_mantle anthropic_bedrock anthropic_mantle "
    "openai_mantle",
    "azure.ai.inference": "azure_ai azureaichatcompletionsmodel",
    "azure.ai.openai": "azure azure_openai",
    "gcp.gemini": "gemini google google_gla generative_ai",
    "gcp.gen_ai": "genai google_genai",  # These clients serve both of Google's APIs under one name.
    "gcp.vertex_ai": "vertexai google_vertexai google_vertex google_cloud anthropicvertex",
    "ibm.watsonx.ai": "ibm watsonx",
    "mistral_ai": "mistral mistralai",
    "openai": "openai_chatgpt openai_codex openai_decisions",
    "x_ai": "xai grok",
}
_NAMES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}


def conventional(provider: str) -> str:
    """Return the conventions' name for a provider, or the client's own where they have none."""
    return _NAMES.get(provider.replace("-", "_"), provider)
