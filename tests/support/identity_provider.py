"""A real OpenID Connect provider, npm's `oidc-provider`, on a loopback port that the OS picks."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import httpx
import pytest
from joserfc import jwt
from joserfc.jwk import RSAKey

PROGRAM = Path(__file__).with_suffix(".mjs")
ROLES = {"Finance team": ["finance"], "Platform": ["operator"], "Staff": []}


class IdentityProvider:
    """Use it as a context manager. `connect` a server, `add` people, and `sign_in` on a page."""

    def __enter__(self):
        if not (shutil.which("node") and (PROGRAM.parents[2] / "node_modules" / "oidc-provider").is_dir()):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("Node, with `npm ci`, is not installed.")
        self._process = subprocess.Popen(["node", PROGRAM], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.url = next(line for line in self._process.stdout if line.startswith("http://")).strip()
        self._http = httpx.Client(base_url=self.url, trust_env=False, verify=False, timeout=60)
        self._clients = []
        self.rotate_key()
        return self

    def __exit__(self, *_):
        self._http.close()
        self._process.kill()
        self._process.communicate()

    def set(self, **changes):
        """`isDown` cuts every connection. `idToken` is sent in place of the real one."""
        self._http.post("/test", json=changes).raise_for_status()

    def configure(self, *, signs_out=True, is_token_thin=False):
        """It forgets who is signed in. A thin ID token leaves the person's claims to userinfo."""
        keys = [self.key.as_dict(private=True)]
        features = {"signsOut": signs_out, "isTokenThin": is_token_thin}
        self.set(configuration={"keys": keys, "clients": self._clients, **features})

    def rotate_key(self):
        self.key = RSAKey.generate_key(2048, auto_kid=True)
        self.configure()

    def add(self, name, *groups, **claims):
        """Here the person is then NAME@example.com, with the `ROLES` of their groups."""
        self.set(people={name: {"email": f"{name}@example.com", "email_verified": True, "groups": groups, **claims}})

    def settings_for(self, public_url, roles=ROLES):
        """Register a client, and return the environment of a server that people reach at that address."""
        console = f"{public_url}/console/"
        client = {"client_id": f"console-{len(self._clients)}", "client_secret": "a secret: with +%/ in it"}
        addresses = {"redirect_uris": [f"{console}sso/callback"], "post_logout_redirect_uris": [console]}
        self._clients.append(client | addresses)
        self.configure()
        return {
            "COUNTERFOIL_PUBLIC_URL": public_url,
            "COUNTERFOIL_OIDC_ISSUER": self.url,
            "COUNTERFOIL_OIDC_CLIENT_ID": client["client_id"],
            "COUNTERFOIL_OIDC_CLIENT_SECRET": client["client_secret"],
            "COUNTERFOIL_OIDC_ROLES": json.dumps(roles),
        }

    def connect(self, server, roles=ROLES, **env):
        """Restart a server with single sign-on, now that its port is known."""
        server.restart(env=self.settings_for(server.url, roles) | env)
        return server

    def token(self, key=None, alg="RS256", **claims):
        """A token as the provider signs one. A claim of None is left out."""
        whole = {"iss": self.url, "iat": int(time.time()), "exp": int(time.time()) + 600, **claims}
        given = {name: value for name, value in whole.items() if value is not None}
        return jwt.encode({"alg": alg, "kid": self.key.kid}, given, key or self.key, algorithms=[alg])

    def sign_in(self, page, name):
        """From the console's sign-in page, until the person is back there."""
        page.get_by_role("button", name="Sign in", exact=True).click()
        page.get_by_label("Account").fill(name)
        page.get_by_role("button", name="Continue").click()
        page.wait_for_url(lambda url: not url.startswith(f"{self.url}/"))
