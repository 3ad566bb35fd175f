"""The settings for notices. Nothing is sent."""

import pytest

from counterfoil import InvalidInput
from counterfoil.core.notice import Route
from counterfoil.server.notices.channels import load
from counterfoil.server.options import Options

ADDRESS = "json://127.0.0.1:1/s3cret"


@pytest.fixture
def read(tmp_path):
    def read(text=None, **options):
        if text is not None:
            (tmp_path / "notices.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
            options["notice_file"] = "notices.yaml"
        return load(Options(**{"public_url": "https://desk.example", **options}), tmp_path)

    return read


def test_addresses_alone_cover_only_the_default_tenant(read):
    mail = "mailto://127.0.0.1:1?from=a@example.com&to=b@example.com,c@example.com"

    channels = read(notice_urls=f"{ADDRESS}, {mail},{ADDRESS}2\n")

    assert [(it.name, it.address) for it in channels] == [("json", ADDRESS), ("email", mail), ("json-2", f"{ADDRESS}2")]
    assert channels[0].route == Route(["default"], ["*"], ["*"], 3600)
    assert "s3cret" not in repr(channels)
    assert read(notice_urls="none", public_url=None) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_means_what_was_typed(read, monkeypatch, encoding):
    monkeypatch.setenv("TOKEN", "s3cret")
    lines = ["Équipe:", "  to: json://127.0.0.1:1/${TOKEN}", "  tenants: [no, 007]", "  roles: legal, finance"]
    lines += ["  kinds: reminder", "  remind: 30m", "  arguments: Yes"]

    [channel] = read("\r\n".join(lines).encode(encoding))

    assert (channel.name, channel.address, channel.has_arguments) == ("Équipe", ADDRESS, True)
    assert channel.route == Route(["007", "no"], ["finance", "legal"], ["reminder"], 1800)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("", "is empty"),
        ("- TO", "line 1: Give each channel a name"),
        ("a: TO", "line 1: Give each channel a name"),
        ("TO:\n  roles: a", "line 1: A name must be"),
        ("a:\n  roles: a", "line 2: The channel 'a' needs `to`"),
        ("a:\n  to: TO\na:\n  to: TO", "line 3: 'a' comes twice"),
        ("a:\n  to: TO\n  tenant: b", "line 3: There is no key 'tenant'. Did you mean 'tenants'?"),
        ("a:\n  to: TO\n  tenants:", "line 3: One value is needed"),
        ("a:\n  to: TO\n  roles: []", "line 3: List whole names"),
        ("a:\n  to: TO\n  tenants: acme-*", "line 3: List whole names"),
        ("a:\n  to: TO\n  tenants: *", "line 3: It is not valid YAML"),
        ("a:\n  to: TO\n  kinds: [approvals]", "line 3: There is no such kind. Did you mean 'approval'?"),
        ("a:\n  to: TO\n  remind: 30", "line 3: `remind` must be a duration with a unit"),
        ("a:\n  to: TO\n  arguments: TO", "line 3: `arguments` must be true or false"),
        ("a:\n  to: TO TO", "line 2: `to` takes one address"),
        ("a:\n  to: TO/${NOT_SET}", "line 2: The variable NOT_SET is not set"),
        ("a:\n  to: slack://s3cret", "line 2: `to` of 'a' is not an address"),
        ("a:\n\tto: TO", "line 2: It is not valid YAML"),
        ("- " * 1000, "nested too deeply"),
    ],
    ids=lambda it: it[:30],
)
def test_a_bad_file_is_refused_by_its_line_and_no_address_is_quoted(read, text, why):
    with pytest.raises(InvalidInput) as refused:
        read(text.replace("TO", ADDRESS))

    assert why in refused.value.message
    assert "notices.yaml" in refused.value.message
    assert "s3cret" not in refused.value.message


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"notice_urls": "dana@example.com"}, "Address 1 of"),
        ({"notice_urls": f"{ADDRESS} https://example.com/s3cret"}, "Address 2 of"),
        ({"notice_urls": "mailto://a:s3cret@example.com?to=b@example.com,dana"}, "Address 1 of"),
        ({"notice_urls": ADDRESS, "public_url": None}, "COUNTERFOIL_PUBLIC_URL"),
        ({"notice_file": ADDRESS}, "COUNTERFOIL_NOTICE_FILE names cannot be read"),
    ],
)
def test_a_bad_variable_is_named(read, options, why):
    with pytest.raises(InvalidInput, match=why) as refused:
        read(**options)

    assert "s3cret" not in refused.value.message
