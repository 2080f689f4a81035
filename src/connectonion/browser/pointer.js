// What the mouse can reach: which elements respond to it, what lies over them, and where a click would land.

const DIALOGS = "dialog[open], [role=dialog], [role=alertdialog], [aria-modal=true]";
const PRESS_EVENTS = ["pointerdown", "mousedown", "pointerup", "mouseup", "click", "auxclick", "dblclick", "contextmenu"];

// Only DevTools can see listeners. `PageState.mark_listeners` sends this event to each element that has one.
const listening = new WeakSet();
addEventListener(LISTENER_EVENT, (event) => listening.add(event.composedPath()[0]), true);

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
  const dialogs = [...rootsUnder(document)].flatMap((root) => [...root.querySelectorAll(DIALOGS)]).filter(isDrawn);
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

let guard = null; // on the click that `aim` prepared

// The point at which an element can be clicked right now, or null. Should the page change before the click arrives,
// the guard swallows it, and `guard.landed` says so.
function aim(element) {
  const [point] = pointsOf(element);
  const moves = (animation) => animation.playState === "running" && isWithin(element, animation.effect?.target);
  const isDisabled = (element.control ?? element).closest(":disabled, [aria-disabled=true]");
  if (!isOnTop(element, point) || isDisabled || document.getAnimations().some(moves)) return null;
  const { promise, resolve } = Promise.withResolvers();
  let hasMissed = false;
  const check = (event) => {
    if (!event.isTrusted) return;
    hasMissed ||= !event.composedPath().includes(element);
    resolve(!hasMissed);
    if (!hasMissed) return end();
    event.preventDefault();
    event.stopImmediatePropagation();
  };
  const end = () => {
    for (const type of PRESS_EVENTS) removeEventListener(type, check, true);
    resolve(false);
  };
  for (const type of PRESS_EVENTS) addEventListener(type, check, true);
  guard = { landed: promise, end };
  return point;
}
