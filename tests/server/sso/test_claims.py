"""The settings, and claims in the shapes that the common providers give them."""

import json

import pytest

from counterfoil import Forbidden, InvalidInput, Principal
from counterfoil.server.sso import claims
from counterfoil.server.sso.settings import SsoSettings

ANN = {"sub": "1", "email": "Ann@Example.com", "email_verified": True}
GROUP = "0b5c7f0e-6a54-4d0b-9f0e-3f1c2d9a7b11"
ROLES = {"Finance team": ["finance"], GROUP: "finance", "/staff/finance": "finance", "ANN@example.com": "finance"}


@pytest.fixture
def settings(monkeypatch):
    def settings(public_url="https://agents.example.com", **changes):
        given = {"issuer": "https://id.example.com/", "client_id": "console", "roles": json.dumps(ROLES), **changes}
        for name, value in given.items():
            monkeypatch.setenv(f"COUNTERFOIL_OIDC_{name.upper()}", value)
        return SsoSettings.if_set(public_url)

    return settings


@pytest.mark.parametrize(
    ("given", "said", "tenant"),
    [
        ({}, {"groups": ["Everyone", "Finance team", "operator"]}, "default"),
        ({"tenant": "acme"}, {"groups": "Finance team", "email_verified": "true"}, "acme"),
        ({"tenant_claim": "tid"}, {"groups": [GROUP], "tid": "t-1", "email_verified": None, "xms_edov": True}, "t-1"),
        ({"roles_claim": "email", "tenant_claim": "hd"}, {"hd": "example.com"}, "example.com"),
        (
            {"roles_claim": "https://example.com/roles", "tenant_claim": "https://example.com/app.org"},
            {"https://example.com/roles": ["Finance team"], "https://example.com/app": {"org": 7}},
            "7",
        ),
        (
            {"roles_claim": "resource_access.my.console.roles", "tenant_claim": "organization"},
            {"resource_access": {"my.console": {"roles": ["/staff/finance"]}}, "organization": {"acme": {"id": "9"}}},
            "acme",
        ),
    ],
    ids=["Okta", "one group as text", "Entra", "Google", "Auth0", "Keycloak"],
)
def test_each_providers_shape(settings, given, said, tenant):
    assert claims.principal_of(ANN | said, settings(**given)) == Principal("ann@example.com", tenant, {"finance"})


@pytest.mark.parametrize(
    ("said", "code"),
    [
        *(({"org": it}, "no_tenant") for it in (None, "", " ", [], ["a", "b"], True, "a\nb", [{"a": 1}])),
        *(({"email_verified": it}, "unverified_email") for it in (None, False, "false")),
        ({"email": None}, "no_user"),
        *(({"groups": it}, "no_access") for it in (None, ["finance"], "Finance", "*")),
    ],
)
def test_claims_that_place_nobody(settings, said, code):
    with pytest.raises(Forbidden) as refused:
        claims.principal_of(ANN | {"org": "acme", "groups": ["Finance team"]} | said, settings(tenant_claim="org"))

    assert refused.value.code == code


def test_groups_that_did_not_fit_in_the_token(settings):
    with pytest.raises(Forbidden, match="too many groups"):
        claims.principal_of(ANN | {"_claim_names": {"groups": "src1"}}, settings())


def test_everyone_can_be_let_in_and_under_another_claim(settings):
    chosen = settings(roles='{"*": []}', user_claim="upn")

    assert claims.principal_of({"upn": "Ann", "email": "unverified@example.com"}, chosen) == Principal("Ann")


def test_an_unverified_address_gives_no_roles_either(settings):
    with pytest.raises(Forbidden, match="is verified"):
        claims.principal_of(ANN | {"email_verified": False}, settings(user_claim="sub", roles_claim="email"))


def test_a_letter_that_lowers_to_ascii_is_not_another_persons(settings):
    said = ANN | {"email": "\N{KELVIN SIGN}im@example.com", "groups": GROUP}

    assert claims.principal_of(said, settings()).id != "kim@example.com"


def test_userinfo_verifies_only_its_own_address(settings):
    token, userinfo = {"sub": "1", "email": ANN["email"]}, ANN | {"groups": GROUP}

    assert not claims.are_complete(token | {"groups": GROUP}, settings())
    assert claims.principal_of(claims.merged(token, userinfo), settings()).id == "ann@example.com"
    with pytest.raises(Forbidden, match="is verified"):
        claims.principal_of(claims.merged(token | {"email": "boss@example.com"}, userinfo), settings())


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"issuer": ""}, "also needs $COUNTERFOIL_OIDC_ISSUER"),
        ({"roles": "", "public_url": None}, "needs $COUNTERFOIL_OIDC_ROLES, $COUNTERFOIL_PUBLIC_URL"),
        ({"issuer": "http://id.example.com"}, "must begin with https://"),
        ({"issuer": "id.example.com"}, "$COUNTERFOIL_OIDC_ISSUER cannot be used"),
        ({"roles": "Finance=finance"}, "must be JSON"),
        ({"roles": '{"Bots": "service"}'}, "would shut a person out"),
        ({"roles": '{"Staff": [""]}'}, "A role in $COUNTERFOIL_OIDC_ROLES"),
        ({"tenant": "acme", "tenant_claim": "org"}, "not both"),
        ({"user_claim": "name"}, "choose their own"),
        ({"session": "8"}, "needs a unit"),
    ],
)
def test_bad_settings(settings, given, said):
    with pytest.raises(InvalidInput) as refused:
        settings(**given)

    assert said in refused.value.message
