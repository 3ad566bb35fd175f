// The arguments of a call beside those of one that was sent, with each difference marked.
import { diffWordsWithSpace } from "diff";
import { Fragment } from "react";
import { Exact, Value, isRecord, isSame, marked } from "./text";

type Pair = { path: string; ours: unknown; theirs: unknown };

// Past this many changed words, a text is marked as a whole, so that a long one cannot freeze the page.
const MOST_EDITS = 400;
const SIDES = ["This call", "Already sent"];

function* pairs(ours: unknown, theirs: unknown, path: string): Generator<Pair> {
  const areAlike = (isRecord(ours) && isRecord(theirs)) || (Array.isArray(ours) && Array.isArray(theirs));
  if (!areAlike || (path && isSame(ours, theirs))) return yield { path, ours, theirs };
  const [one, other] = [ours, theirs].map((it) => new Map(Object.entries(it)));
  for (const name of new Set([...one.keys(), ...other.keys()]))
    yield* pairs(one.get(name), other.get(name), path ? `${path}.${name}` : name);
}

function sides({ ours, theirs }: Pair) {
  if (isSame(ours, theirs) || typeof ours !== "string" || typeof theirs !== "string")
    return [<Value of={ours} />, <Value of={theirs} />];
  const words = diffWordsWithSpace(theirs, ours, { maxEditLength: MOST_EDITS }) ?? [
    { value: theirs, removed: true, added: false },
    { value: ours, removed: false, added: true },
  ];
  return [words.filter((it) => !it.removed), words.filter((it) => !it.added)].map((side) => (
    <span className="string">
      <bdi className="exact">
        {side.map(({ value, added, removed }, at) => (
          <Fragment key={at}>
            {added || removed ? <mark className="differs">{marked(value, true)}</mark> : marked(value, true)}
          </Fragment>
        ))}
      </bdi>
    </span>
  ));
}

/** Names a difference that the eye would miss. */
function howItDiffers({ ours, theirs }: Pair) {
  if (typeof ours !== "string" || typeof theirs !== "string") return "differs";
  if (ours.normalize() === theirs.normalize()) return "differs in Unicode form only";
  return ours.trim() === theirs.trim() ? "differs in white space only" : "differs";
}

export function Comparison({ call, sent }: { call: unknown; sent: unknown }) {
  const rows = [...pairs(call, sent, "")];
  return (
    <>
      <section className="comparison" aria-label="The exact arguments, beside what was sent">
        <div className="sides" aria-hidden>
          {SIDES.map((it) => (
            <strong key={it}>{it}</strong>
          ))}
        </div>
        {rows.map((row, at) => {
          const differs = !isSame(row.ours, row.theirs);
          return (
            <dl key={at} className={differs ? "is-different" : undefined}>
              <dt>
                <Exact>{row.path}</Exact> {differs && <small>{howItDiffers(row)}</small>}
              </dt>
              {sides(row).map((value, side) => (
                <dd key={side}>
                  <span className="label">{SIDES[side]}</span>
                  {value}
                </dd>
              ))}
            </dl>
          );
        })}
      </section>
      {rows.every((it) => isSame(it.ours, it.theirs)) && <p className="quiet">The arguments are the same.</p>}
    </>
  );
}
