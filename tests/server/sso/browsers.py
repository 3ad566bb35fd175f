"""A browser's part in signing in, at the level of HTTP: it keeps cookies, follows redirects and fills in one form."""

from urllib.parse import parse_qsl, urlsplit

import httpx


def query_of(url):
    return dict(parse_qsl(urlsplit(str(url)).query))


class Browser(httpx.Client):
    def __init__(self, server):
        super().__init__(base_url=server.url, timeout=60, trust_env=False, verify=False)

    def begin(self, **query):
        """Returns the address that the server sends the browser to."""
        return self.get("/console/sso/sign-in", params=query).headers["location"]

    def at_provider(self, url, name, **form):
        """Returns the address that the provider sends the browser back to."""
        while "/sso/callback?" not in url:
            reply = self.post(url, data={"account": name, **form}) if "/interaction/" in url else self.get(url)
            assert reply.is_redirect, reply.text
            url = str(reply.next_request.url)
        return url

    def finish(self, callback):
        """Returns the code of the refusal, or None."""
        reply = self.get(callback)
        refused = query_of(reply.headers["location"]).get("refused")
        assert ("-session=" in reply.headers["set-cookie"]) == (refused is None)
        return refused

    def sign_in(self, name):
        return self.finish(self.at_provider(self.begin(), name))

    @property
    def cookie(self):
        """The header that has the session."""
        [found] = [f"{it.name}={it.value}" for it in self.cookies.jar if it.name.endswith("-session")]
        return found

    @property
    def me(self):
        """The user's id, or else the code of the refusal."""
        found = self.get("/v1/me").json()
        return found.get("id") or found["code"]
