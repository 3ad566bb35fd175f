// A reverse proxy that strips a path prefix and rewrites `Host`. Its arguments are the prefix and the server's port.
import { createServer, request } from "node:http";
import { connect } from "node:net";

const [prefix, port] = process.argv.slice(2);
const onward = ({ url, method, headers }) => ({
  method,
  path: url.slice(prefix.length),
  headers: { ...headers, host: "inside" },
});

const proxy = createServer((asked, reply) => {
  if (!asked.url.startsWith(`${prefix}/`)) return reply.writeHead(404).end();
  const sent = request({ host: "127.0.0.1", port, agent: false, ...onward(asked) }, (answer) =>
    answer.pipe(reply.writeHead(answer.statusCode, answer.headers)),
  );
  asked.pipe(sent.on("error", () => reply.destroy()));
});
proxy.on("upgrade", (asked, socket) => {
  const { path, headers } = onward(asked);
  const inner = connect(port, "127.0.0.1");
  inner.write([`GET ${path} HTTP/1.1`, ...Object.entries(headers).map((it) => it.join(": ")), "", ""].join("\r\n"));
  for (const end of [socket, inner]) end.on("error", () => (socket.destroy(), inner.destroy()));
  socket.pipe(inner).pipe(socket);
});
proxy.listen(0, "127.0.0.1", () => console.log(`http://127.0.0.1:${proxy.address().port}${prefix}`));
process.stdin.on("close", () => process.exit()).resume();
