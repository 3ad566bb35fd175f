// The guard against a gesture that both opens something and decides it.

/** Longer than a double click, or a second tap by someone who thinks that the first was missed. */
const LOCKED_MS = 1000;
const DECIDING = "button:not([type=button]), button[data-action], .decision button";

// Each lock is an animation: it shows itself, and its time only begins once the button has been drawn.
const locks = new WeakMap<Element, Animation>();

const isLocked = (button: Element) => locks.has(button) && button.ariaDisabled === "true";

function lock(button: Element) {
  if (locks.has(button)) return;
  const animation = button.animate({ filter: ["opacity(0.45)", "opacity(0.45)"] }, LOCKED_MS);
  // Unlike `disabled`, this leaves the focus and the button's own state alone.
  button.ariaDisabled = "true";
  animation.onfinish = () => (button.ariaDisabled = null);
  locks.set(button, animation);
}

/** Returns whether a button is still locked. If so its time starts again, so pressing on and on never gets through. */
export function turnsAway(button: Element) {
  if (isLocked(button)) locks.get(button)!.currentTime = 0;
  return isLocked(button);
}

/**
 * Give this as an element's `ref`. Each deciding button that appears in it is locked for its first second, and never
 * takes a press that began in that time, a key that is held down, or the second click of a double.
 */
export function guard(region: HTMLElement | null) {
  if (!region) return;
  const lockNew = () => region.querySelectorAll(DECIDING).forEach(lock);
  const observer = new MutationObserver(lockNew);
  const listening = new AbortController();
  let begunEarly: Element | undefined;

  function on<T extends keyof HTMLElementEventMap>(
    type: T,
    isRefused: (event: HTMLElementEventMap[T], button: Element) => unknown,
  ) {
    const listener = (event: HTMLElementEventMap[T]) => {
      const button = (event.target as Element).closest(DECIDING);
      if (button && isRefused(event, button)) (event.preventDefault(), event.stopPropagation());
    };
    region!.addEventListener(type, listener, { capture: true, signal: listening.signal });
  }

  on("pointerdown", (_, button) => void (begunEarly = turnsAway(button) ? button : undefined));
  on("keydown", ({ key, repeat }, button) => [" ", "Enter"].includes(key) && (turnsAway(button) || repeat));
  // `detail` counts a pointer's clicks, and is 0 for a key's.
  on("click", ({ detail }, button) => turnsAway(button) || detail > 1 || (detail === 1 && button === begunEarly));
  lockNew();
  observer.observe(region, { childList: true, subtree: true });
  return () => (observer.disconnect(), listening.abort());
}
