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

// Whether the element is under the mouse. The event's path alone may be from before a `:hover` style moved it.
function isHitBy(event, element) {
  const point = { x: event.clientX, y: event.clientY };
  return event.composedPath().includes(element) && (event.type !== "pointerdown" || isOnTop(element, point));
}

// The element that the page has drawn in place of one that it removed, if the event goes to that.
function replacementOf(element, event) {
  const isAlike = (node) => node.localName === element.localName && node.textContent === element.textContent;
  return element.isConnected ? undefined : event.composedPath().find(isAlike);
}

// Whether the element lost a click after its press. It did not if the page answered the press by hiding it or by
// opening a menu over it. It did if it has moved from under the mouse, or been drawn afresh.
function slipsAway(event, element) {
  if (event.composedPath().includes(element)) return false;
  if (event.type === "pointerdown") return true; // the second press of a double click
  const { left, right, top, bottom } = element.getBoundingClientRect();
  const { clientX: x, clientY: y } = event; // which may be rounded down
  const isUnder = left - 1 < x && x < right && top - 1 < y && y < bottom;
  return Boolean(replacementOf(element, event)) || (element.checkVisibility() && !isUnder);
}

let guard = null; // on the input that is about to be sent

// Watch for input that is meant for the element, and that ends with an event of `lastType`. From the first event that
// would go to another element, all are swallowed until the guard ends. `onArrival` is called ahead of the page's
// handlers. The input's fate is one of:
//   "unseen"   no event came
//   "missed"   the page got no input
//   "slipped"  the element got a press, but not the rest
//   "arrived"  the element got its input
//   "handled"  the page has also dealt with the last event, so any navigation that it starts has been requested
function startGuard(element, types, lastType, onArrival) {
  const { promise, resolve } = Promise.withResolvers();
  let fate = "unseen";
  let mayBeOver = lastType === "input" || element.localName === "select"; // whose native menu takes the release
  let firstTimer, lastEvent, lastTimer;
  const beforeHandlers = (event) => {
    if (!event.isTrusted) return;
    if (fate === "unseen") {
      fate = isHitBy(event, element) ? "arrived" : "missed";
      if (fate === "arrived") onArrival?.();
    } else if (fate === "arrived" && !mayBeOver) {
      if (event.type === "pointerdown") element = replacementOf(element, event) ?? element;
      if (slipsAway(event, element)) fate = "slipped";
    }
    if (fate !== "arrived") {
      resolve(fate);
      event.preventDefault();
      event.stopImmediatePropagation();
      return;
    }
    const isLastRelease = event.type === "mouseup" && (lastType !== "dblclick" || event.detail > 1);
    mayBeOver ||= isLastRelease || event.type === lastType || event.type === "contextmenu";
    firstTimer ??= setTimeout(() => mayBeOver && end(), 50); // the last event may never come
    if (event.type === lastType) {
      lastEvent = event;
      addEventListener(lastType, afterHandlers); // now, so that it follows any that the page has added
      lastTimer = setTimeout(() => setTimeout(() => (resolve("handled"), end()))); // after the page's timers of 0 ms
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
    resolve(fate);
  };
  for (const type of types) addEventListener(type, beforeHandlers, true);
  guard = { fate: promise, end };
}
