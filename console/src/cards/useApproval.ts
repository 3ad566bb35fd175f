import type { Schemas } from "@counterfoil/client";
import { useQuery } from "@tanstack/react-query";
import { byId, hasRole, useSession, type Api } from "../session";
import { isDenial } from "../ui/refusals";

type Approval = Schemas["Approval"];

/** An operator may answer any doubtful call, and its requester has no say as such. */
export function missingRoles(me: Schemas["Me"], { roles, doubtful }: Approval) {
  if (doubtful && hasRole(me, "operator")) return [];
  return doubtful && !roles.length ? ["operator"] : roles.filter((role) => !hasRole(me, role));
}

const asksFor = (me: Schemas["Me"], it: Approval) =>
  it.status === "pending" && !it.approved_by.includes(me.id) && !missingRoles(me, it).length;

export const mayApprove = (me: Schemas["Me"], it: Approval) =>
  asksFor(me, it) && !me.read_only && (it.self_approval || it.requester !== me.id);

/** In milliseconds. An approver may not follow the thread's events, so the card asks. */
function pauseAfter({ outcome }: Approval) {
  if (outcome?.status === "approved" || outcome?.status === "sending") return 1000;
  return ["rejected", "expired", "undone", "cancelled"].includes(outcome?.status ?? "") ? false : 4000;
}

/**
 * Follows an approval to its end, through those that replace it.
 * It stops before one that this person could approve, so that other values never slip under their pointer.
 */
export function followApproval(api: Api, me: Schemas["Me"], id: string) {
  const read = (id: string) => api.data(api.GET("/v1/approvals/{id}", byId(id)));

  async function follow(approval: Approval): Promise<{ approval: Approval; next?: Approval }> {
    if (!approval.outcome?.replaced_by) return { approval };
    try {
      const next = await read(approval.outcome.replaced_by);
      return asksFor(me, next) ? { approval, next } : await follow(next);
    } catch (error) {
      if (isDenial(error)) return { approval };
      throw error;
    }
  }

  return read(id).then(follow);
}

export function useApproval(id: string) {
  const { api, me } = useSession();
  return useQuery({
    queryKey: ["followed approval", id],
    queryFn: () => followApproval(api, me, id),
    refetchInterval: ({ state: { data } }) => !!data && pauseAfter(data.approval),
  });
}
