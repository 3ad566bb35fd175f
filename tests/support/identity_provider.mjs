// The real `oidc-provider`, with pages that load nothing from elsewhere. identity_provider.py drives it.
import { createServer } from "node:http";
import { json, text } from "node:stream/consumers";
import Provider from "oidc-provider";

const page = (title, body) =>
  `<!doctype html><html lang="en"><meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">
   <title>${title}</title><main><h1>${title}</h1>${body}</main>`;
const LOGIN = `<form method="post"><label>Account <input name="account" autofocus></label><button>Continue</button>
  <button name="cancel" value="yes">Cancel</button></form>`;
const CLAIMS = ["email", "email_verified", "name", "groups", "org"];

const state = { people: {}, idToken: null, isDown: false };
let provider, handle;

function build({ keys, clients, signsOut, isTokenThin }) {
  provider = new Provider(issuer, {
    clients,
    jwks: { keys },
    cookies: { keys: ["for tests only"] },
    claims: { openid: ["sub"], profile: CLAIMS, email: ["email", "email_verified"] },
    conformIdTokenClaims: isTokenThin,
    pkce: { required: () => true },
    ttl: { AccessToken: 600, Grant: 3600, IdToken: 600, Interaction: 600, Session: 3600 },
    findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ ...state.people[sub], sub }) }),
    renderError: (ctx, { error }) => void (ctx.body = page("Refused", error)),
    async loadExistingGrant({ oidc }) {
      const grant = new provider.Grant({ clientId: oidc.client.clientId, accountId: oidc.session.accountId });
      grant.addOIDCScope("openid email profile");
      await grant.save();
      return grant;
    },
    features: {
      devInteractions: { enabled: false },
      rpInitiatedLogout: {
        enabled: signsOut,
        logoutSource(ctx, form) {
          ctx.body = page(
            "Example Identity",
            `${form}<button form="op.logoutForm" name="logout" value="yes">Yes</button>`,
          );
        },
        postLogoutSuccessSource: (ctx) => void (ctx.body = page("Signed out", "")),
      },
    },
  });
  provider.use(async (ctx, next) => {
    await next();
    if (ctx.path === "/token" && ctx.body?.id_token && state.idToken) ctx.body.id_token = state.idToken;
  });
  handle = provider.callback();
}

async function answer(request, response) {
  if (request.url === "/test") {
    const { configuration, people, ...changes } = await json(request);
    Object.assign(state, changes, { people: { ...state.people, ...people } });
    if (configuration) build(configuration);
    return response.end();
  }
  if (state.isDown) return request.socket.destroy();
  if (!request.url.startsWith("/interaction/")) return handle(request, response);
  if (request.method === "GET")
    return response.setHeader("content-type", "text/html").end(page("Example Identity", LOGIN));
  const form = new URLSearchParams(await text(request));
  const result = form.has("cancel") ? { error: "access_denied" } : { login: { accountId: form.get("account") } };
  await provider.interactionFinished(request, response, result);
}

const server = createServer((request, response) =>
  answer(request, response).catch((error) => response.writeHead(500).end(String(error))),
);
await new Promise((listening) => server.listen(0, "127.0.0.1", listening));
const issuer = `http://127.0.0.1:${server.address().port}`;
console.log(issuer);
console.info = () => {}; // Its notices would fill the pipe.
process.stdin.on("close", () => process.exit()).resume(); // So that it never outlives the tests.
