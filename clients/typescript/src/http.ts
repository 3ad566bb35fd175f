import createClient from "openapi-fetch";
import type { components, paths } from "./generated/http.js";
import { parseExactly } from "./json.js";

export type Schemas = components["schemas"];

/** The server said no or, with a `status` of 0, did not answer. */
export class Refused extends Error {
  constructor(
    readonly status: number,
    readonly code: string,
    message: string,
  ) {
    super(message);
  }
}

/** An openapi-fetch client, and `data`, which gives a call's result or throws `Refused`. */
export function connect(url: string, token?: string) {
  // A project's own auth may read either.
  const headers = token ? { "X-Api-Key": token, Authorization: `Bearer ${token}` } : {};
  const client = createClient<paths>({ baseUrl: url, headers });
  const texts = new WeakMap<Response, string>();
  client.use({ onResponse: async ({ response }) => void texts.set(response, await response.clone().text()) });

  async function data<T>(call: Promise<{ data?: T; error?: unknown; response: Response }>): Promise<T> {
    const { error, response } = await call.catch(() => {
      throw new Refused(0, "unreachable", "The server did not answer.");
    });
    if (response.ok) return parseExactly(texts.get(response) || "null") as T;
    const problem = (error ?? {}) as Partial<Schemas["ProblemDetails"]>;
    const detail = problem.detail ?? `The server answered ${response.status}.`;
    throw new Refused(response.status, problem.code ?? "unexpected", detail);
  }

  return { ...client, data };
}
