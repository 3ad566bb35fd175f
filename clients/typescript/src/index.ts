export { Refused, connect, type Schemas } from "./http.js";
export { parseExactly } from "./json.js";
export { Live, type LiveOptions, type LiveState } from "./live.js";
export type * as Messages from "./generated/live.js";
