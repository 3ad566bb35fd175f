"""Which of a server's settings are hidden in what it says."""

import pytest

from counterfoil.mcp.files import config
from tests.support.shops import whoami


def shown(text, **entry):
    return config.read({"shop": entry}).servers["shop"].credentials.hidden_in(text)


def test_a_result_keeps_a_number_that_is_also_a_setting(make_shop):
    shop = make_shop("stdio")
    entry = shop.entry(token="sk-9fq7Zz81", tools={"whoami": {"read": True}})
    entry["env"]["MAX_TOKENS"] = "100000"

    said = whoami(shop.load({"shop": entry}), note="100000 rows for sk-9fq7Zz81")

    assert said["note"] == "100000 rows for [secret]"


@pytest.mark.parametrize(
    "setting",
    [
        *("MAX_TOKENS=100000", "maxOutputTokens=100000", "TOKEN_LIMIT=100000", "TOKEN_TTL_SECONDS=604800"),
        *("AUTH_MODE=oauth2", "AUTH_USER=alice@shop.test", "TOKEN_URL=https://id.shop.test/oauth2/token"),
        *("GIT_AUTHOR=Alice Smith", "KEYWORDS=refund", "TOKENIZER=cl100k_base", "BYPASS_CACHE=always"),
        *("SORT_KEY=created_at", "JIRA_PROJECT_KEY=SUPPORT", "KEY_PREFIX=orders", "KEYFILE=/etc/shop.pem"),
    ],
)
def test_a_setting_that_is_no_secret_is_left(setting):
    name, _, value = setting.partition("=")

    assert shown(value, command="shop", env={name: value}, args=[f"--{name.replace('_', '-')}", value]) == value


@pytest.mark.parametrize(
    "setting",
    [
        *("API_KEY=123456789", "APIKEY=abcdefgh", "apiKey=abcdefgh", "PGPASSWORD=123456", "MYSQL_PWD=hunter22"),
        *("GITHUB_PAT=abcdefgh", "API_TOKENS=abcd,efgh", "SECRET_KEY_BASE=abcdefgh", "TOKEN_2=123456789"),
        *("MAX_API_KEY=abcdefgh", "COSMOS_PRIMARY_KEY=C2y6yDjf5R+ob0N8A7Cgv30VRDJIWEHLM", "SECRET_ID=abcdefgh"),
        *(
            "AUTH_URL=https://id.shop.test/9f8e7d6c5b4a",
            "Authorization=abcdefgh",
            "SENTRY_DSN=https://ab12@shop.test/1",
        ),
    ],
)
def test_a_secret_is_hidden(setting):
    name, _, value = setting.partition("=")

    assert shown(f"It is {value}.", command="shop", env={name: value}) == "It is [secret]."


def test_a_token_is_hidden_without_its_scheme_but_a_passphrases_last_word_is_not():
    headers = {"Authorization": "SSWS 00abcdef", "X-Passphrase": "correct horse battery"}

    said = shown("00abcdef, a battery, correct horse battery", url="http://shop.test/mcp", headers=headers)

    assert said == "[secret], a battery, [secret]"
