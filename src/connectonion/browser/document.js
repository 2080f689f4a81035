// What the verbs ask of one document. The page's own scripts have no way to reach this closure.
// An element is known by a number, which stays its own for as long as the document lives.

const numbers = new WeakMap();
const elements = [];
const FIELDS = ["textbox", "searchbox", "spinbutton", "combobox"];
const CHOOSERS = ["combobox", "listbox"];
// The ways to say a role after a name. Longer ones come first, so that "radio button" is not read as "button".
const ROLE_WORDS = Object.entries({
  "radio button": ["radio"], "check box": ["checkbox"], "text box": FIELDS, "text field": FIELDS,
  "input field": FIELDS, "text area": FIELDS, "search box": FIELDS, "menu item": ["menuitem"], "drop down": CHOOSERS,
  field: FIELDS, input: [...FIELDS, "checkbox", "radio", "slider"], box: [...FIELDS, "checkbox"], textarea: FIELDS,
  textbox: FIELDS, dropdown: CHOOSERS, select: CHOOSERS, menu: CHOOSERS, list: CHOOSERS,
  toggle: ["switch", "checkbox"], image: ["img"], heading: ["heading"],
  ...Object.fromEntries([...CONTROLS].filter((role) => role !== "textbox").map((role) => [role, [role]])),
});
// What each use of a target can act on. Reading and clicking take any element.
const SUITS = {
  fill: (element) => element.isContentEditable || (hasValue(element) && element.localName !== "select"),
  select: (element) => CHOOSERS.includes(roleOf(element)),
  check: (element) => /checkbox|radio|switch/.test(roleOf(element)) || element.hasAttribute("aria-checked"),
  upload: (element) => element.type === "file",
};
const shownFor = (use) => (element) => isVisible(element) || (use === "upload" && SUITS.upload(element));
// A name with one of these words is clicked or checked only when given whole: "Save" must not click "Don't save".
// They are English, so on a page in another language every name must be given whole.
const RISKY = /\b(no|not|don't|never|without|cancel|delete|remove|erase|wipe|destroy)\b/;
const isRisky = (element) =>
  RISKY.test(fold(nameOf(element))) || !/^(en\b|$)/i.test(element.closest("[lang]")?.getAttribute("lang") ?? "");

function numberOf(element) {
  if (!numbers.has(element)) numbers.set(element, elements.push(new WeakRef(element)) - 1);
  return numbers.get(element);
}

function elementAt(number) {
  const element = elements[number]?.deref();
  return element?.isConnected ? element : null;
}

// `document.body` may be an image, a form or a frame with that name.
const pageBody = () => document.querySelector("body, frameset") ?? document.documentElement;

function innermost(found) {
  const outer = new Set();
  for (let node of found) while ((node = parentOf(node)) && !outer.has(node)) outer.add(node);
  return found.filter((element) => !outer.has(element));
}

function describe(element) {
  const role = roleOf(element);
  const name = nameOf(element, role) || (CONTROLS.has(role) ? "" : tidy(spokenText(element)));
  return { number: numberOf(element), role: role || element.localName, name: clip(name, 80) };
}

function nearbyText(element) {
  const own = tidy(visibleText(element));
  for (let around = parentOf(element); around; around = parentOf(around)) {
    const text = tidy(visibleText(around));
    if (text !== own) return clip(text, 80);
  }
  return "";
}

function namesOf(element) {
  const names = [nameOf(element), ...labelsOf(element), element.getAttribute("placeholder")].map(fold);
  return names.flatMap((name) => [name, name.replace(/[\s:*]+$/, "")]).filter(Boolean); // as in "Email: *"
}

function byWholeText(...spellings) {
  const found = [];
  const longest = spellings[0].length * 2 + 9;
  const read = (element) => {
    const part = (child) => {
      if (isText(child)) return child.data;
      if (!isElement(child) || !isRendered(child)) return "";
      return isInline(child) ? read(child) : ` ${read(child)} `;
    };
    const text = childrenOf(element).map(part).join("").replace(/\s+/g, " ");
    if (text.length < longest && spellings.includes(fold(text)) && isVisible(element)) found.push(element);
    return text;
  };
  if (pageBody()) read(pageBody());
  return innermost(found);
}

function bySelector(selector, isShown) {
  return elementsUnder(document, selector).filter(isShown);
}

// Whether an element with no size of its own still shows what is inside it, as a list of floats or an app's root may.
function overflows(element) {
  const shows = (child) => isElement(child) && (isDrawn(child) || overflows(child));
  return isRendered(element) && styleOf(element).overflow === "visible" && childrenOf(element).some(shows);
}

// Such an element can be read. It counts only if nothing else matches, so that an index means the same to every verb.
function bySelectorFor(selector, use) {
  const found = bySelector(selector, shownFor(use));
  return found.length || use !== "read" ? found : bySelector(selector, overflows);
}

function isSelector(text) {
  try {
    document.createDocumentFragment().querySelector(text);
    return true;
  } catch {
    return false;
  }
}

// Returns a search for the visible elements with certain roles. What is kept from screen readers, or is behind a modal
// dialog, has no role; its text can still name it.
function roleSearch() {
  const isBehind = outOfReach();
  const isExposed = (element) => isVisible(element) && !element.closest("[aria-hidden=true]") && !isBehind(element);
  return (roles) => elementsUnder(document).filter((one) => roles.includes(roleOf(one)) && isExposed(one));
}

// Whether the name holds these words whole: "book now" holds "book", but not "ok".
function holdsWords(name, words) {
  if (!name.includes(words)) return false;
  const edges = [...new Intl.Segmenter("en", { granularity: "word" }).segment(name)].map((one) => one.index);
  const isEdge = (at) => (at === name.length || edges.includes(at)) && !/\S-$/.test(name.slice(0, at));
  return edges.some((at) => name.startsWith(words, at) && isEdge(at) && isEdge(at + words.length));
}

// The ways in which words name an element, strictest first. The last matches part of a name.
function stepsFor(words, use) {
  const wanted = fold(words);
  const bare = wanted.replace(/^the /, "");
  const suits = (element) => SUITS[use]?.(element.control ?? element) ?? true;
  const withRoles = roleSearch();
  const controls = withRoles([...CONTROLS]).map((element) => [element, namesOf(element)]);
  const named = (fits) => controls.filter(([, names]) => names.some(fits)).map(([element]) => element);
  const withRole = () =>
    ROLE_WORDS.filter(([word]) => bare.endsWith(` ${word}`)).flatMap(([word, roles]) => {
      const names = [bare, wanted].map((text) => text.slice(0, -word.length - 1).replace(/^["'](.+)["']$/, "$1"));
      return withRoles(roles).filter((one) => namesOf(one).some((name) => names.includes(name)));
    });
  // As the <b> in <button><b>Delete</b> account</button>, which is only part of a name.
  const isFragment = (element) => {
    const control = isInline(element) && controlAround(element);
    const isNamedByText = control && NAMED_BY_CONTENT.has(roleOf(control));
    return use !== "read" && isNamedByText && fold(spokenText(control)) !== wanted;
  };
  const exact = [
    () => named((name) => name === wanted),
    () => [...new Set([...named((name) => name === bare), ...withRole()])],
    () => byWholeText(wanted).filter((element) => !isFragment(element)),
  ];
  const isProse = /^[a-z ]+$/i.test(words) && words !== wanted; // "Select" and "Details" are words, not tags
  const partial = () => {
    const around = byWholeText(wanted).filter(isFragment).map(controlAround);
    const found = [...new Set([...named((name) => holdsWords(name, wanted)), ...around])].filter(suits);
    return !/read|fill/.test(use) && found.length === 1 && isRisky(found[0]) ? [] : found;
  };
  return [
    ...exact.map((find) => () => innermost(find().filter(suits))),
    () => (isSelector(words) && !isProse ? bySelectorFor(words, use) : []),
    () => innermost(named((name) => name.replaceAll(" ", "") === wanted.replaceAll(" ", "")).filter(suits)),
    () => (SUITS[use] ? looselyLabelled(wanted.replace(/[\s:*]+$/, ""), suits) : []),
    // Any element may open a list or a file chooser that the page draws itself.
    ...exact.map((find) => () => (use === "select" || use === "upload" ? innermost(find()) : [])),
    partial,
  ];
}

function snapshotRows(root) {
  const rows = [];
  const isBehind = outOfReach();
  const addText = (depth, text) => {
    const last = rows.at(-1);
    if (last?.role === "text" && last.depth === depth) last.text += text;
    else if (text.trim()) rows.push({ depth, role: "text", text });
  };
  const visit = (node, depth, isSpoken) => {
    if (isText(node) && !isSpoken && showsText(parentOf(node))) addText(depth, node.data);
    if (!isElement(node) || !(isRendered(node) || standInsFor(node).length)) return;
    const responds = !isSpoken && takesPointer(node);
    const role = roleOf(node) || (responds ? "generic" : "");
    if (!role || !isVisible(node)) {
      const gap = isInline(node) ? "" : " ";
      addText(depth, gap);
      for (const child of childrenOf(node)) visit(child, depth, isSpoken);
      return addText(depth, gap);
    }
    const name = nameOf(node, role);
    const control = CONTROLS.has(role) || responds;
    const hint = control && !name ? hintFor(node) : "";
    const url = node.localName === "a" ? clip(node.getAttribute("href") ?? "", 200) : "";
    const number = numberOf(node);
    const behind = (control || role === "iframe") && isBehind(node);
    const states = statesOf(node, role);
    rows.push({ depth, role, name, control, behind, hint, url, number, states, text: valueOf(node) });
    for (const option of node.localName === "select" ? node.options : []) {
      rows.push({ depth: depth + 1, role: "option", name: option.label, states: statesOf(option, "option") });
    }
    const saysItsContent = isSpoken || (name !== "" && name === tidy(spokenText(node)));
    for (const child of childrenOf(node)) visit(child, depth + 1, saysItsContent);
  };
  visit(root, 0, false);
  return rows.map((row) => ({ ...row, text: tidy(row.text) }));
}

// What tells a control with no name from the others in a list of controls: its text, or else its id or class.
function hintFor(element) {
  if (hasValue(element)) return "";
  const id = element.getAttribute("id");
  const label = id ? `#${id}` : [...element.classList].map((name) => `.${name}`).join("");
  return clip(tidy(spokenText(element)) || label, 80);
}

function textOf(element) {
  if (!element.matches("input, textarea, select")) return visibleText(element);
  return hasValue(element) ? valueOf(element) : nameOf(element);
}

// Pages copy what is typed into attributes, so each password in the document is masked wherever it appears.
function attributeOf(element, name) {
  const value = element.getAttribute(name);
  if (!value) return value;
  if (isPassword(element) && /value/i.test(name)) return MASK;
  const passwords = bySelector("input", isPassword).flatMap((field) => [field.value, field.defaultValue]);
  const masked = passwords.filter(Boolean).reduce((text, password) => text.replaceAll(password, MASK), value);
  return masked.replace(/(\/\/[^/:@\s]*:)[^/\s]+@/g, `$1${MASK}@`);
}

function scrollerFor(element) {
  const page = document.scrollingElement ?? document.documentElement;
  const scrolls = (one) => one.scrollHeight > one.clientHeight + 1 && /auto|scroll/.test(styleOf(one).overflowY);
  if (element) {
    while (element && !scrolls(element)) element = parentOf(element);
    return element ?? page;
  }
  if (page.scrollHeight > page.clientHeight + 1) return page;
  const area = (one) => one.clientWidth * one.clientHeight;
  return elementsUnder(document).filter(scrolls).sort((a, b) => area(b) - area(a))[0] ?? page;
}

function selectorFor(element) {
  const tag = CSS.escape(element.localName);
  const isUnique = (selector) => elementsUnder(document, selector).length === 1;
  const byAttribute = ["data-testid", "name", "aria-label"]
    .filter((name) => element.hasAttribute(name))
    .map((name) => `${tag}[${name}="${CSS.escape(element.getAttribute(name))}"]`);
  const id = element.getAttribute("id"); // on a form, `.id` and `.children` may be fields with those names
  const short = [...(id ? [`#${CSS.escape(id)}`] : []), ...byAttribute].find(isUnique);
  const parent = element.parentElement ?? element.parentNode.host;
  if (short || !parent) return short ?? tag;
  let position = 0;
  for (let sibling = element; sibling; sibling = sibling.previousElementSibling) position++;
  return `${selectorFor(parent)} > ${tag}:nth-child(${position})`;
}

// The elements that the strictest way of matching finds, and which way that was.
function locate(target, use) {
  const selector = target.startsWith("css=") ? target.slice(4) : null;
  if (selector !== null && !isSelector(selector)) return { invalid: true };
  const searches = () => (selector === null ? stepsFor(target, use) : [() => bySelectorFor(selector, use)]);
  const withCssText = cssTextSelector;
  const steps = searches();
  let plainSteps;
  for (const [step, find] of steps.entries()) {
    let matches = find();
    if (!matches.length && withCssText && selector === null) {
      cssTextSelector = ""; // try without the text that CSS adds, which may be only an icon's name
      matches = (plainSteps ??= searches())[step]();
      cssTextSelector = withCssText;
    }
    if (matches.length) return { step, partial: step > 0 && step === steps.length - 1, matches };
  }
  return {};
}

// Focus a plain text field and select its value, so that typing replaces it. False if it is not ready for that.
function selectForTyping(field) {
  const isPlain = /^(text|textarea|search|email|password|url|tel)$/.test(field.type) && isEditable(field);
  if (!isPlain || field.matches("[aria-disabled=true]") || !isOnTop(field, pointsOf(field)[0])) return false;
  field.focus();
  field.select();
  return field.getRootNode().activeElement === field;
}

// The element that a target names beyond doubt, if there is one. A number stands for a ref.
function onlyMatch(target, index, use) {
  if (typeof target === "number") return elementAt(target);
  const { matches = [], partial } = locate(target, use);
  const isInDoubt = partial || (index === null && matches.length > 1);
  return isInDoubt ? null : matches[index ?? 0];
}

const answers = {
  locate(target, use) {
    const found = locate(target, use);
    return { ...found, matches: found.matches?.map(describe) };
  },
  // If the target is ready for a click that ends with this event, guard that click and describe the element.
  prepareClick(target, index, lastEvent) {
    const element = onlyMatch(target, index, "click");
    const point = element && listenersRun() && clickablePoint(element);
    if (!point) return null;
    startGuard(element, PRESS_EVENTS, lastEvent);
    return { ...describe(element), point };
  },
  // The same for typing. The value is selected again as the text arrives, since a page may rewrite it on focus.
  prepareFill(target, index) {
    const field = onlyMatch(target, index, "fill");
    const described = field && listenersRun() && describe(field);
    if (!described || !selectForTyping(field)) return null;
    startGuard(field, TYPING_EVENTS, "input", () => field.select());
    guard.field = field;
    return described;
  },
  // Guard a click that Playwright is about to send. As it does, take the button or link around the element for it.
  guardClick(element, lastEvent) {
    if (!listenersRun()) return false;
    startGuard(element.closest("button, [role=button], a, [role=link]") ?? element, PRESS_EVENTS, lastEvent);
    return true;
  },
  // The field that an element is or labels, with what it holds.
  field: (element) => ({ number: numberOf(element.control ?? element), ...heldBy(element.control ?? element) }),
  fileInput: (element) => fileInputOf(element) && numberOf(fileInputOf(element)),
  stepShortOf: (number, text) => stepShortOf(elements[number].deref(), text),
  beginChoosing,
  options: (control, wanted) =>
    optionsOf(control).map((option) => ({
      ...describe(option),
      fits: namesOf(option).includes(fold(wanted)),
      is_chosen: option.matches("[aria-multiselectable=true] [aria-selected=true]"), // a click would clear it
    })),
  isVisible,
  describe: (number) => elementAt(number) && { ...describe(elementAt(number)), visible: isVisible(elementAt(number)) },
  nearby: (number) => (elementAt(number) ? nearbyText(elementAt(number)) : ""),
  controls: () => roleSearch()([...CONTROLS]).map(describe),
  snapshot(number) {
    if (listenersOf) markListeners();
    const root = number === null ? pageBody() : elementAt(number);
    return root ? snapshotRows(root) : [];
  },
  text(number) {
    const element = number === null ? pageBody() : elementAt(number);
    return element ? textOf(element) : "";
  },
  texts: (found) => found.map(textOf),
  attribute: (number, name) => elementAt(number) && attributeOf(elementAt(number), name),
  links: () => elementsUnder(document, "a[href], area[href]").map((one) => one.href),
  selector: (number) => elementAt(number) && selectorFor(elementAt(number)),
  focused() {
    let element = document.activeElement ?? pageBody();
    while (element.shadowRoot?.activeElement) element = element.shadowRoot.activeElement;
    const value = element.isContentEditable ? element.innerText : valueOf(element);
    return {
      ...describe(element), name: nameOf(element), role: roleOf(element) || null, tag: element.localName,
      id: element.getAttribute("id"), is_editable: isEditable(element),
      value_preview: isPassword(element) ? null : clip(value, 160),
    };
  },
  at(x, y) {
    const hit = elementAtPoint(x, y);
    return hit && describe(controlAround(hit) ?? hit);
  },
  scroll(number, pixels) {
    const scroller = scrollerFor(number === null ? null : elementAt(number));
    scroller.scrollBy({ top: pixels, behavior: "instant" });
    const screen = scroller.clientHeight;
    return { y: Math.round(scroller.scrollTop), max_y: scroller.scrollHeight - screen, screen };
  },
  cover(element) {
    const hit = coverOf(element);
    return hit && `<${hit.localName}${hit.id ? ` id="${hit.id}"` : ""}>${clip(tidy(spokenText(hit)), 40)}`;
  },
  spotOnLabel(element) {
    const spot = spotOnLabel(element);
    return spot && { number: numberOf(spot.label), position: { x: spot.x, y: spot.y } };
  },
};

// Remember which fields are passwords, before a click can reveal them.
const notePasswords = () => document.querySelectorAll("input[type=password]").forEach(isPassword);

// Do the slow part of a first search. Unlike `ask` it leaves a guard alone, since it may run beside a command.
function warmUp() {
  notePasswords();
  findsShadow(document);
}

// One string crosses to Python, which is many times faster than Playwright's encoding of a large value.
function encode(answer) {
  return JSON.stringify(answer ?? null, function (key) {
    return this[key]; // as it was before any `toJSON` that the page gave to all arrays
  });
}

function ask(name, args) {
  labelsByControl = documentHasShadows = null;
  cssTextSelector = findCssTextSelector();
  guard?.end();
  notePasswords();
  return encode(answers[name](...args));
}

// What became of the guarded input and, if it was typed, what the field then held.
async function outcome() {
  const { fate, field } = guard ?? {};
  return encode({ fate: await fate, held: field && heldBy(field) });
}

// What a field holds once the page's handlers, and their timers of 0 ms, have had their turn.
async function heldSoon(number) {
  const field = elements[number].deref();
  if (listenersRun()) await new Promise((resume) => setTimeout(resume));
  return encode(field && heldBy(field));
}

return { ask, elementAt, warmUp, outcome, heldSoon, endGuard: () => guard?.end() };
