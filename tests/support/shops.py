"""Starting `mcp_shop`, and loading its tools."""

import json
import subprocess
import sys
from pathlib import Path

from counterfoil import mcp_tools

SCRIPT = str(Path(__file__).with_name("mcp_shop.py"))
FREE = {"approve": False}


class HttpShop:
    def __init__(self):
        self.port = 0
        self.start()

    def start(self):
        self.process = subprocess.Popen(
            [sys.executable, SCRIPT, str(self.port)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        with self.process.stdout:
            self.port = int(self.process.stdout.readline())

    def kill(self):
        self.process.kill()
        self.process.wait()


class Shop:
    """One test's view of a server: over HTTP if it is given one, and otherwise over stdio."""

    def __init__(self, folder, service, http=None, protocol="auto"):
        self.folder, self.http, self.protocol, self._loaded = folder, http, protocol, []
        self._state = {"port": service.port, "account": service.account}
        self.change()

    def change(self, **state):
        self._state |= state
        (self.folder / "draft").write_text(json.dumps(self._state))
        (self.folder / "draft").replace(self.folder / "shop.json")

    def entry(self, token=None, **ours):
        if self.http:
            headers = {"X-Shop": str(self.folder), **({"Authorization": f"Bearer {token}"} if token else {})}
            address = {"url": f"http://127.0.0.1:{self.http.port}/mcp", "headers": headers}
        else:
            env = {"SHOP": str(self.folder), **({"SHOP_TOKEN": token} if token else {})}
            address = {"command": sys.executable, "args": [SCRIPT], "env": env}
        return {**address, "counterfoil": {"protocol": self.protocol, **ours}}

    def load(self, servers, **options):
        self._loaded.append(mcp_tools(servers, **options))
        return self._loaded[-1]

    def tools(self, ours=None, **by_tool):
        settings = {f"shop/{name}": given for name, given in by_tool.items()}
        return self.load({"shop": self.entry(**(ours or {}))}, tools=settings)

    def close(self):
        for tools in self._loaded:
            tools.close()


def named(tools, name):
    return next(tool for tool in tools if tool.name == name)


def whoami(tools, name="whoami", **arguments):
    return json.loads(named(tools, name).invoke(arguments)[0]["text"])
