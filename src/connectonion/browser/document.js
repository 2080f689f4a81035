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

// What is kept from screen readers, such as the page behind a dialog, has no role. Its text can still name it.
function withRoles(fits) {
  const isExposed = (element) => isVisible(element) && !element.closest("[aria-hidden=true], [inert]");
  return [...elementsUnder(document)].filter((element) => fits(roleOf(element)) && isExposed(element));
}

function namesOf(element) {
  const names = [nameOf(element), ...labelsOf(element), element.getAttribute("placeholder")].map(fold);
  return names.flatMap((name) => [name, name.replace(/[\s:*]+$/, "")]).filter(Boolean); // as in "Email: *"
}

function byWholeText(wanted) {
  const found = [];
  const read = (element) => {
    const part = (child) => {
      if (isText(child)) return child.data;
      if (!isElement(child) || !isRendered(child)) return "";
      return isInline(child) ? read(child) : ` ${read(child)} `;
    };
    const text = childrenOf(element).map(part).join("").replace(/\s+/g, " ");
    if (text.length < wanted.length * 2 + 9 && fold(text) === wanted && isVisible(element)) found.push(element);
    return text;
  };
  if (pageBody()) read(pageBody());
  return innermost(found);
}

function bySelector(selector) {
  return [...elementsUnder(document)].filter((element) => element.matches(selector) && isVisible(element));
}

function isSelector(text) {
  try {
    document.createDocumentFragment().querySelector(text);
    return true;
  } catch {
    return false;
  }
}

// The steps by which words name an element, in order.
function stepsFor(words) {
  const wanted = fold(words);
  const bare = wanted.replace(/^the /, "");
  const controls = withRoles((role) => CONTROLS.has(role)).map((element) => [element, namesOf(element)]);
  const named = (fits) => controls.filter(([, names]) => names.some(fits)).map(([element]) => element);
  const withRole = () =>
    ROLE_WORDS.filter(([word]) => bare.endsWith(` ${word}`)).flatMap(([word, roles]) => {
      const names = [bare, wanted].map((text) => text.slice(0, -word.length - 1).replace(/^["'](.+)["']$/, "$1"));
      return withRoles((role) => roles.includes(role)).filter((one) => namesOf(one).some((n) => names.includes(n)));
    });
  return [
    () => innermost(named((name) => name === wanted)),
    () => innermost([...new Set([...named((name) => name === bare), ...withRole()])]),
    () => byWholeText(wanted),
    () => (isSelector(words) ? bySelector(words) : []),
    () => named((name) => name.includes(wanted)),
    () => innermost(named((name) => name.replaceAll(" ", "") === wanted.replaceAll(" ", ""))), // "Login" for "Log in"
  ];
}

function snapshotRows(root) {
  const rows = [];
  const addText = (depth, text) => {
    const last = rows.at(-1);
    if (last?.role === "text" && last.depth === depth) last.text += text;
    else if (text.trim()) rows.push({ depth, role: "text", text });
  };
  const visit = (node, depth, isSpoken) => {
    if (isText(node) && !isSpoken && showsText(parentOf(node))) addText(depth, node.data);
    if (!isElement(node) || !isRendered(node)) return;
    const role = roleOf(node) || (!isSpoken && isClickable(node) ? "generic" : "");
    if (!role || !isVisible(node)) {
      const gap = isInline(node) ? "" : " ";
      addText(depth, gap);
      for (const child of childrenOf(node)) visit(child, depth, isSpoken);
      return addText(depth, gap);
    }
    const name = nameOf(node, role);
    const control = CONTROLS.has(role) || role === "generic" || node.hasAttribute("onclick");
    const url = node.localName === "a" ? clip(node.getAttribute("href") ?? "", 200) : "";
    const number = numberOf(node);
    rows.push({ depth, role, name, control, url, number, states: statesOf(node, role), text: valueOf(node) });
    for (const option of node.localName === "select" ? node.options : []) {
      rows.push({ depth: depth + 1, role: "option", name: option.label, states: statesOf(option, "option") });
    }
    const saysItsContent = isSpoken || (name !== "" && name === tidy(spokenText(node)));
    for (const child of childrenOf(node)) visit(child, depth + 1, saysItsContent);
  };
  visit(root, 0, false);
  return rows.map((row) => ({ ...row, text: tidy(row.text) }));
}

function isClickable(element) {
  if (element.localName === "label") return false;
  const points = (one) => one && styleOf(one).cursor === "pointer";
  return element.hasAttribute("onclick") || (points(element) && !points(parentOf(element)));
}

function elementAtPoint(x, y) {
  let found = document.elementFromPoint(x, y);
  for (let inner; (inner = found?.shadowRoot?.elementFromPoint(x, y)) && inner !== found; ) found = inner;
  return found;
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
  return [...elementsUnder(document)].filter(scrolls).sort((a, b) => area(b) - area(a))[0] ?? page;
}

function selectorFor(element) {
  const tag = CSS.escape(element.localName);
  const isUnique = (selector) => [...elementsUnder(document)].filter((one) => one.matches(selector)).length === 1;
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

const answers = {
  locate(target) {
    const selector = target.startsWith("css=") ? target.slice(4) : null;
    if (selector !== null && !isSelector(selector)) return { invalid: true };
    for (const [step, find] of (selector === null ? stepsFor(target) : [() => bySelector(selector)]).entries()) {
      const found = find();
      if (found.length) return { step, matches: found.map(describe) };
    }
    return {};
  },
  isVisible,
  describe: (number) => elementAt(number) && { ...describe(elementAt(number)), visible: isVisible(elementAt(number)) },
  nearby: (number) => (elementAt(number) ? nearbyText(elementAt(number)) : ""),
  controls: () => withRoles((role) => CONTROLS.has(role)).map(describe),
  snapshot(number) {
    const root = number === null ? pageBody() : elementAt(number);
    return root ? snapshotRows(root) : [];
  },
  text(number) {
    const element = number === null ? pageBody() : elementAt(number);
    if (!element) return "";
    if (!element.matches("input, textarea, select")) return visibleText(element);
    return hasValue(element) ? valueOf(element) : nameOf(element);
  },
  links: () => [...elementsUnder(document)].filter((one) => one.matches("a[href], area[href]")).map((one) => one.href),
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
    let control = hit;
    while (control && !CONTROLS.has(roleOf(control))) control = parentOf(control);
    return hit && describe(control ?? hit);
  },
  scroll(number, screens) {
    const scroller = scrollerFor(number === null ? null : elementAt(number));
    scroller.scrollBy({ top: screens * scroller.clientHeight, behavior: "instant" });
    return { y: Math.round(scroller.scrollTop), max_y: scroller.scrollHeight - scroller.clientHeight };
  },
  // For a field, which Playwright would fill even under an overlay. Its own label may lie over it.
  cover(element) {
    element.scrollIntoViewIfNeeded();
    const box = element.getBoundingClientRect();
    const hits = [0.5, 0.1, 0.9].map((x) => elementAtPoint(box.left + box.width * x, box.top + box.height / 2));
    const isOwn = (hit) => !hit || [element, ...labelElementsOf(element)].some((own) => isWithin(hit, own));
    if (!isVisible(element) || hits.some(isOwn)) return null;
    const [hit] = hits;
    return `<${hit.localName}${hit.id ? ` id="${hit.id}"` : ""}>${clip(tidy(spokenText(hit)), 40)}`;
  },
};

// One string crosses to Python, which is many times faster than Playwright's encoding of a large value.
function ask(name, args) {
  labelsByControl = null;
  return JSON.stringify(answers[name](...args) ?? null, function (key) {
    return this[key]; // as it was before any `toJSON` that the page gave to all arrays
  });
}

return { elementAt, ask };
