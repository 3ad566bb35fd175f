import { QueryClient } from "@tanstack/react-query";
import createClient from "openapi-fetch";
import type { components, paths } from "./generated/http";

export type Schemas = components["schemas"];

export class Refused extends Error {
  constructor(
    public status: number,
    message: string,
  ) {
    super(message);
  }
}

export const queries = new QueryClient({
  defaultOptions: { queries: { networkMode: "always", retry: false }, mutations: { networkMode: "always" } },
});

export const api = createClient<paths>();
api.use({
  onRequest({ request }) {
    request.headers.set("X-CSRFToken", document.cookie.match(/(?:^|; )helpdesk_csrf=([^;]*)/)?.[1] ?? "");
    const user = sessionStorage.getItem("user");
    if (user && !isWhoAmI(request)) request.headers.set("X-User", user);
  },
  onResponse({ request, response }) {
    if (response.status === 401 && !isWhoAmI(request)) queries.invalidateQueries({ queryKey: ["me"] });
  },
});

function isWhoAmI(request: Request) {
  return request.method === "GET" && request.url.endsWith("/api/session");
}

type Problem = { detail?: string | { msg: string }[] };

/** The body of a good response. Anything else is thrown, in words for the user. */
export async function data<T>(call: Promise<{ data?: T; error?: unknown; response: Response }>): Promise<T> {
  const { data, error, response } = await call.catch(() => {
    throw new Refused(0, "The help desk is not answering. Try again in a moment.");
  });
  if (response.ok) return data as T;
  const detail = (error as Problem | undefined)?.detail ?? "Something went wrong at the help desk. Try again.";
  const words = typeof detail === "string" ? detail : detail.map((it) => it.msg).join(" ");
  throw new Refused(response.status, words);
}
