"""The `mcp` extra and langchain-mcp-adapters in one environment. `conformance/versions.py` makes one of each kind."""

from importlib import import_module

import pytest

from counterfoil import InvalidInput, govern, mcp_tools
from tests.support.agents import agent, pipeline
from tests.support.versions import needs

LEAVE_THE_ADAPTERS = "pip uninstall langchain-mcp-adapters && pip install 'fastmcp"
KEEP_THE_ADAPTERS = "pip install 'mcp<2'"


@needs("langchain-mcp-adapters", "mcp<2")
class TestWhereTheAdaptersWork:
    @pytest.mark.parametrize("use", [mcp_tools, govern])
    def test_the_extras_functions_name_the_clash(self, use):
        with pytest.raises(InvalidInput, match=LEAVE_THE_ADAPTERS) as refusal:
            use({})

        assert refusal.value.code == "missing_extra"

    def test_so_does_the_route(self, serve_on, sqlite_db):
        reply = serve_on(sqlite_db, lambda: agent([])).http().post("/mcp", json={})

        assert reply.status_code == 501
        assert LEAVE_THE_ADAPTERS in reply.text


@needs("langchain-mcp-adapters", "mcp>=2")
class TestWhereTheExtraWorks:
    def test_a_project_that_imports_the_adapters_is_told_the_cure(self, serve_on, sqlite_db, tmp_path):
        (tmp_path / "adapted.py").write_text("from langchain_mcp_adapters.client import MultiServerMCPClient")

        with pytest.raises(ChildProcessError, match=KEEP_THE_ADAPTERS):
            serve_on(sqlite_db, dict, manifest={"graphs": {"agent": f"{tmp_path}/adapted.py:graph"}})

    def test_so_is_a_run_that_imports_them_late(self, app_of):
        def late(_):
            import_module("langchain_mcp_adapters.tools")

        run = app_of(pipeline(late)).start({"log": []})

        assert KEEP_THE_ADAPTERS in run.error.message
