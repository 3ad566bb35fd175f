import { Refused } from "@counterfoil/client";
import type { ReactNode } from "react";
import { Link, Redirect } from "wouter";
import { useAddress, useSearchText } from "../address";
import { useRead } from "../session";
import { Empty, Loaded } from "../ui/states";

const PAGES = { run: "/runs", effect: "/ledger" };

/** The run or the effect whose id begins so, among those that this person may open. */
const useWholeId = (start: string, enabled = true) =>
  useRead(["whole id", start], (api) => api.GET("/v1/ids/{start}", { params: { path: { start } } }), { enabled });

/** Shows its page for a whole id. An address with a short one is replaced by that of its run or effect. */
export function WholeId({ of, children }: { of: string; children: ReactNode }) {
  const isShort = /^[0-9a-f]{4,31}$/i.test(of);
  const query = useWholeId(of, isShort);
  const [[path], search] = [useAddress(), useSearchText()];
  if (!isShort) return children;
  const code = query.error instanceof Refused && query.error.code;
  if (code === "ambiguous_id")
    return <Empty title={`More than one id begins with ${of}`}>Give more of the id, or search for it.</Empty>;
  if (code === "not_found") return <Empty title={`No run or effect that you may open begins with ${of}`} />;
  return (
    <Loaded query={query}>
      {({ kind, id }) => {
        const isHere = path.startsWith(`${PAGES[kind]}/`);
        return (
          <Redirect to={isHere ? path.replace(of, id) + (search && `?${search}`) : `${PAGES[kind]}/${id}`} replace />
        );
      }}
    </Loaded>
  );
}

/** For a search that is an id: a link to what it names, unless that is among the rows `listed`. */
export function NamedById({ search = "", listed }: { search?: string; listed: { id: string }[] }) {
  const isId = /^[0-9a-f]{8,32}$/i.test(search);
  const { data } = useWholeId(search, isId);
  if (!isId || !data || listed.some((it) => it.id === data.id)) return;
  return (
    <p className="notice">
      That is the id of {data.kind === "run" ? "a run" : "an effect"}.{" "}
      <Link to={`${PAGES[data.kind]}/${data.id}`}>Open the {data.kind}</Link>
    </p>
  );
}
