// What the mouse can reach: which elements respond to it, what lies over them, and where a click would land.

const DIALOGS = "dialog[open], [role=dialog], [role=alertdialog], [aria-modal=true]";
const PRESS_EVENTS = ["pointerdown", "mousedown", "pointerup", "mouseup", "click", "auxclick", "dblclick", "contextmenu"];
const TYPING_EVENTS = ["beforeinput", "input"];

// Only DevTools can see listeners. It lends a main document this function, unless the page has its own of that name.
const isLent = typeof getEventListeners === "function" && /\[(Command Line API|native code)\]/.test(getEventListeners);
const listenersOf = isLent ? getEventListeners : null;
const listening = new WeakSet();

// Note the elements that listen for the mouse. An element that listens on behalf of the controls inside it is left out,
// as is a framework's root, which hears everything.
function markListeners() {
  for (const element of document.querySelectorAll("body :not(a[href], button, input)")) {
    const heard = Object.keys(listenersOf(element));
    const isPressed = heard.some((type) => /^(click|dblclick|mousedown|pointerdown|dragstart)$/.test(type));
    const isOwn = isPressed && !element.querySelector("a[href], button, input, select, textarea, [role]");
    if (heard.length < 20 && (isOwn || heard.includes("drop"))) listening.add(element);
  }
}

// Whether an element that has no control's role can still be clicked, dragged or dropped on.
function takesPointer(element) {
  if (element.matches("label, body")) return false;
  const invites = (one) => one && /^(pointer|move|grab)$/.test(styleOf(one).cursor);
  const declares = element.matches("[onclick], [ondrop], [ondragover], [draggable=true], a[title]");
  return declares || listening.has(element) || (invites(element) && !invites(parentOf(element)));
}

function elementAtPoint(x, y) {
  let found = document.elementFromPoint(x, y);
  for (let inner; (inner = found?.shadowRoot?.elementFromPoint(x, y)) && inner !== found; ) found = inner;
  return found;
}

function controlAround(node) {
  while (node && !CONTROLS.has(roleOf(node))) node = parentOf(node);
  return node;
}

// Points across the element's first line or box, from the middle outwards.
function pointsOf(element) {
  const box = [...element.getClientRects()].find((one) => one.width && one.height);
  const pointAt = (part) => ({ x: box.left + box.width * part, y: box.top + box.height / 2 });
  return box ? [0.5, 0.1, 0.9, 0.02].map(pointAt) : [];
}

const isOnTop = (element, point) => Boolean(point) && isWithin(elementAtPoint(point.x, point.y), element);

// Returns a test of whether an element is out of reach: inert, or behind a modal dialog.
function outOfReach() {
  const dialogs = elementsUnder(document, DIALOGS).filter(isDrawn);
  if (!dialogs.length) return (element) => Boolean(element.closest("[inert]"));
  const corner = elementAtPoint(1, 1); // a backdrop, if there is one, reaches every corner
  const modal = dialogs.find((one) => one.matches(":modal") && isWithin(corner, one));
  const box = corner?.getBoundingClientRect();
  const floats = corner && /fixed|absolute/.test(styleOf(corner).position);
  const backdrop = floats && box.width > innerWidth * 0.9 && box.height > innerHeight * 0.9 ? corner : null;
  return (element) => {
    if (element.closest("[inert], [aria-hidden=true]")) return true;
    if (modal) return !isWithin(element, modal);
    if (!backdrop || [backdrop, ...dialogs].some((one) => isWithin(element, one))) return false;
    const list = element.closest("[role=listbox], [role=menu]"); // a dialog's own list is often drawn outside it
    return !isOnTop(list ?? element, pointsOf(list ?? element)[0]);
  };
}

// What hides a field or a drop target, which Playwright does not check. Its label and its decoration do not count.
function coverOf(element) {
  element.scrollIntoViewIfNeeded();
  const box = element.getBoundingClientRect();
  const decorates = (hit) => {
    const { width, height } = hit.getBoundingClientRect();
    const isNear = isWithin(hit, parentOf(parentOf(element)) ?? element);
    return isNear && height < box.height + 40 && (width < box.width + 40 || element.localName === "select");
  };
  const drawing = element.ownerSVGElement ?? element; // a shape may be only an outline
  const isOwn = (hit) => !hit || [drawing, ...labelElementsOf(element)].some((own) => isWithin(hit, own));
  const hits = pointsOf(element).map(({ x, y }) => elementAtPoint(x, y));
  return !isDrawn(element) || hits.some((hit) => isOwn(hit) || decorates(hit)) ? null : hits[0];
}

// Where to click a styled checkbox that takes no clicks itself: on its label, but not on a link in that.
function spotOnLabel(element) {
  for (const label of standInsFor(element).filter(isDrawn)) {
    label.scrollIntoViewIfNeeded();
    if (isOnTop(element, pointsOf(element)[0])) return null;
    const isPlain = (point) => {
      const control = controlAround(elementAtPoint(point.x, point.y));
      return isOnTop(label, point) && !(control && isWithin(control, label));
    };
    const point = [...pointsOf(element).slice(0, 1), ...pointsOf(label)].find(isPlain);
    const { left, top } = label.getBoundingClientRect();
    if (point) return { label, x: point.x - left - label.clientLeft, y: point.y - top - label.clientTop };
  }
  return null;
}

// The point at which an element can be clicked right now, or null.
function clickablePoint(element) {
  const [point] = pointsOf(element);
  const moves = (animation) => animation.playState === "running" && isWithin(element, animation.effect?.target);
  const isDisabled = (element.control ?? element).closest(":disabled, [aria-disabled=true]");
  return isOnTop(element, point) && !isDisabled && !document.getAnimations().some(moves) ? point : null;
}

// Whether the page's handlers are all that an event causes. A click may go on to follow a link, or to work a form.
function hasNoDefaultAction(event) {
  const mayAct = "a, area, label, input, select, summary, form, [form]";
  const mayHideOne = (element) => element.localName.includes("-") && !element.shadowRoot; // in a closed shadow root
  const acts = (node) => isElement(node) && (node.matches(mayAct) || mayHideOne(node));
  return event.type === "input" || event.defaultPrevented || !event.composedPath().some(acts);
}

// False in a sandboxed document, where no guard would work.
function listenersRun() {
  let heard = false;
  const probe = document.createElement("i");
  probe.addEventListener("probe", () => (heard = true));
  probe.dispatchEvent(new Event("probe"));
  return heard;
}

let guard = null; // on the input that is about to be sent

// Watch for input that is meant for the element, and that ends with an event of `lastType`. If the page has changed, so
// that the first event goes to another element, every event is swallowed until the guard ends. Otherwise `onArrival` is
// called, ahead of the page's handlers. The outcome is one of:
//   "missed"   the page got no input
//   "arrived"  the element got the first event
//   "handled"  the page has also dealt with the last, so any navigation that the input starts has been requested
function startGuard(element, types, lastType, onArrival) {
  const { promise, resolve } = Promise.withResolvers();
  let hasArrived = null; // until the first event
  let firstTimer, lastEvent, lastTimer;
  const beforeHandlers = (event) => {
    if (!event.isTrusted) return;
    if (hasArrived === null && (hasArrived = event.composedPath().includes(element))) onArrival?.();
    if (!hasArrived) {
      resolve("missed");
      event.preventDefault();
      event.stopImmediatePropagation();
      return;
    }
    firstTimer ??= setTimeout(end, 50); // the last event may never come, as when a native menu opens
    if (event.type === lastType) {
      lastEvent = event;
      addEventListener(lastType, afterHandlers); // now, so that it follows any that the page has added
      lastTimer = setTimeout(() => setTimeout(() => resolve("handled"))); // after the handlers' own timers of 0 ms
    }
  };
  // After input, Chromium holds timers back until its next frame, so they are not awaited if nothing can follow.
  // Timers are numbered in sequence, which shows whether the page's handlers set any.
  const afterHandlers = (event) => {
    if (event !== lastEvent || !hasNoDefaultAction(event)) return;
    if (lastTimer === firstTimer + 1 && setTimeout(() => {}) === lastTimer + 1) resolve("handled");
  };
  const end = () => {
    for (const type of types) removeEventListener(type, beforeHandlers, true);
    removeEventListener(lastType, afterHandlers);
    resolve(hasArrived ? "arrived" : "missed");
  };
  for (const type of types) addEventListener(type, beforeHandlers, true);
  guard = { outcome: promise, end };
}
