import type { Live, LiveState, Messages, Schemas, connect } from "@counterfoil/client";
import { useInfiniteQuery, useMutation, useQuery, useQueryClient } from "@tanstack/react-query";
import { createContext, use, useCallback, useEffect, useEffectEvent, useRef } from "react";

export type Api = ReturnType<typeof connect>;
type Call<T> = Promise<{ data?: T; error?: unknown; response: Response }>;

export interface Session {
  api: Api;
  live: Live;
  state: LiveState;
  me: Schemas["Me"];
  signOut?: () => void;
}

export const SessionContext = createContext<Session>(null!);
export const useSession = () => use(SessionContext);
export const hasRole = (me: Schemas["Me"], role: string) => me.roles?.includes(role) ?? true;
export const byId = (id: string) => ({ params: { path: { id } } });

/** `isMoving` says of what was read that it is about to change, and so is read again each second. */
export function useRead<T>(
  key: unknown[],
  call: (api: Api) => Call<T>,
  { isMoving, ...options }: ReadOptions & { isMoving?: (found: T) => boolean } = {},
) {
  const { api } = useSession();
  return useQuery({
    queryKey: key,
    queryFn: () => api.data(call(api)),
    refetchInterval: ({ state: { data } }) => (data !== undefined && isMoving?.(data) ? 1000 : false),
    ...options,
  });
}

type ReadOptions = { enabled?: boolean; refetchInterval?: number | false; staleTime?: "static"; gcTime?: number };

export function usePages<T>(
  key: unknown[],
  call: (api: Api, cursor?: string) => Call<{ items: T[]; next: string | null }>,
  options: ReadOptions = {},
) {
  const { api } = useSession();
  const query = useInfiniteQuery({
    queryKey: key,
    queryFn: ({ pageParam }) => api.data(call(api, pageParam)),
    initialPageParam: undefined as string | undefined,
    getNextPageParam: (page) => page.next ?? undefined,
    ...options,
  });
  return { ...query, data: query.data?.pages.flatMap((page) => page.items) };
}

export type Pages<T> = ReturnType<typeof usePages<T>>;

/** A change, after which all that is on show is read again, whether it was made or refused. */
export function useMove<Given, T>(call: (api: Api, given: Given) => Call<T>) {
  const { api } = useSession();
  const refresh = useRefresh();
  return useMutation({ mutationFn: (given: Given) => api.data(call(api, given)), onSettled: refresh });
}

/** However often it is called, one reading is under way at a time, and one always follows the last call. */
export function useRefresh() {
  const queries = useQueryClient();
  const state = useRef({ isBusy: false, isDue: false }).current;
  return useCallback(() => {
    state.isDue = true;
    if (state.isBusy) return;
    state.isBusy = true;
    void (async () => {
      while (state.isDue) {
        state.isDue = false;
        await queries.invalidateQueries({ predicate: ({ queryKey }) => queryKey[0] !== "me" });
        await new Promise((resolve) => setTimeout(resolve, 150));
      }
      state.isBusy = false;
    })();
  }, [queries, state]);
}

/** From wherever `cursor` stood when the thread was first given. */
export function useThread(thread: string | undefined, cursor: number, onMessage: (it: Messages.LivePush) => void) {
  const { live } = useSession();
  const heard = useEffectEvent(onMessage);
  const begin = useEffectEvent((name: string) => live.subscribe(name, (it) => heard(it), { cursor }));
  useEffect(() => (thread === undefined ? undefined : begin(thread)), [live, thread]);
}
