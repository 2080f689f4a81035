// Roles, accessible names and visible text. `document.py` joins this with the other scripts here in one closure.

const CONTROLS = new Set([
  "button", "checkbox", "combobox", "link", "listbox", "menuitem", "menuitemcheckbox", "menuitemradio", "option",
  "radio", "searchbox", "slider", "spinbutton", "switch", "tab", "textbox", "treeitem",
]);
const NAMED_BY_CONTENT = new Set([
  "button", "checkbox", "heading", "link", "menuitem", "menuitemcheckbox", "menuitemradio", "option", "radio",
  "switch", "tab", "tooltip", "treeitem",
]);
const TAG_ROLES = {
  article: "article", aside: "complementary", blockquote: "blockquote", button: "button", canvas: "img",
  caption: "caption", dd: "definition", details: "group", dialog: "dialog", dt: "term", fieldset: "group",
  figure: "figure", footer: "contentinfo", form: "form", frame: "iframe", h1: "heading", h2: "heading",
  h3: "heading", h4: "heading", h5: "heading", h6: "heading", header: "banner", hr: "separator", iframe: "iframe",
  img: "img", li: "listitem", main: "main", meter: "meter", nav: "navigation", ol: "list", option: "option",
  output: "status", p: "paragraph", progress: "progressbar", summary: "button", table: "table", td: "cell",
  textarea: "textbox", tr: "row", ul: "list",
};
const INPUT_ROLES = {
  button: "button", checkbox: "checkbox", file: "button", image: "button", number: "spinbutton", radio: "radio",
  range: "slider", reset: "button", search: "searchbox", submit: "button",
};
const UNRENDERED = new Set(["script", "style", "noscript", "template", "head"]);
const MASK = "********";

const tidy = (text) => (text ?? "").replace(/[\u200b\u00ad]/g, "").replace(/\s+/g, " ").trim();
// Text as it would be typed: in lower case, with plain quotes and dashes, "ss" for ß and "..." for an ellipsis.
const fold = (text) =>
  tidy(text).replace(/[‘’ʼ´`]/g, "'").replace(/[“”„]/g, '"').replace(/[‐-―−]/g, "-").normalize("NFKC").toUpperCase()
    .toLowerCase();
const clip = (text, most) => (text.length > most ? `${text.slice(0, most)}…` : text);
const isText = (node) => node.nodeType === 3; // not `instanceof`: a page may have its own `Text` or `Element`
const isElement = (node) => node.nodeType === 1;
const parentOf = (node) => node.assignedSlot ?? node.parentElement ?? node.parentNode?.host ?? null;
const isInline = (element) => element.localName !== "br" && /^(inline|contents)$/.test(styleOf(element).display);
const styleOf = (element) => getComputedStyle(element);
const showsText = (element) => styleOf(element).visibility === "visible";

let cssTextSelector = ""; // for one question: the elements whose `::before` and `::after` are read, if any
const selectorsBySheet = new WeakMap();

// A selector for the elements to which CSS may add words, or "". To ask each element would make reading much slower.
function findCssTextSelector() {
  if (hasShadows(document)) return "*";
  const selectors = [...document.styleSheets, ...document.adoptedStyleSheets].flatMap(wordSelectorsOf);
  return selectors.includes("*") ? "*" : selectors.map((one) => `:is(${one})`).join();
}

function wordSelectorsOf(sheet) {
  const inRule = (rule) => {
    if (rule.type === 3) return wordSelectorsOf(rule.styleSheet); // an @import
    const inner = [...(rule.cssRules ?? [])].flatMap(inRule);
    if (!/attr\(|var\(|"[^"]*[\p{L}\p{N}]/u.test(rule.style?.content ?? "")) return inner;
    const isNested = !rule.selectorText || /&|:scope/.test(rule.selectorText);
    return [...inner, isNested ? "*" : rule.selectorText.replace(/::(before|after)/g, ":is(*)")];
  };
  try {
    const rules = sheet.cssRules;
    const known = selectorsBySheet.get(sheet);
    if (known?.count === rules.length && known.first === rules[0]) return known.selectors;
    selectorsBySheet.set(sheet, { count: rules.length, first: rules[0], selectors: [...rules].flatMap(inRule) });
    return selectorsBySheet.get(sheet).selectors;
  } catch {
    return ["*"]; // another site's sheet cannot be read
  }
}

// The words that `::before` or `::after` draws, as a list of one text node or none. Icons and bullets are no words.
function cssText(element, pseudo) {
  const style = getComputedStyle(element, pseudo);
  const { content } = style;
  if (!content.includes('"') || element.matches("input, img, select, textarea, iframe")) return [];
  if (style.display === "none" || style.visibility !== "visible" || style.opacity === "0") return [];
  let text = "";
  for (const [token, quoted] of content.matchAll(/"((?:\\.|[^"\\])*)"|\((?:"(?:\\.|[^"\\])*"|[^)"])*\)|\//g)) {
    text = token === "/" ? "" : text + (quoted ?? ""); // what follows a slash is read in place of the rest
  }
  const data = text.replace(/\\(?:[0-9a-f]{1,6} ?|(.))/g, (_, plain) => plain ?? " ");
  const gap = style.display === "inline" ? "" : " ";
  return /[\p{L}\p{N}]/u.test(data) ? [{ nodeType: 3, data: gap + data + gap, parentElement: element }] : [];
}

// The children as they are drawn: through open shadow roots and slots, and with the text that CSS adds.
function childrenOf(element) {
  if (!cssTextSelector || !element.matches(cssTextSelector)) return nodesIn(element);
  return [...cssText(element, "::before"), ...nodesIn(element), ...cssText(element, "::after")];
}

function nodesIn(element) {
  if (element.shadowRoot) return [...element.shadowRoot.childNodes];
  if (element.localName === "slot" && element.assignedNodes().length) return element.assignedNodes();
  if (element.localName === "details" && !element.open) return [...element.querySelectorAll(":scope > summary")];
  return /^(textarea|select|iframe)$/.test(element.localName) ? [] : [...element.childNodes];
}

let documentHasShadows = null; // for one question

// Whether the root, or any element inside it, has an open shadow root.
function hasShadows(root) {
  documentHasShadows ??= findsShadow(document);
  return documentHasShadows && (root === document || findsShadow(root));
}

function findsShadow(root) {
  const all = root.querySelectorAll("*");
  for (let i = 0, count = all.length; i < count; i++) if (all[i].shadowRoot) return true; // an iterator is slower
  return Boolean(root.shadowRoot);
}

// The elements that match, in document order, and through open shadow roots.
function elementsUnder(root, selector = "*") {
  if (!hasShadows(root)) return [...root.querySelectorAll(selector)];
  return [...root.querySelectorAll("*")].flatMap((element) => [
    ...(element.matches(selector) ? [element] : []),
    ...(element.shadowRoot ? elementsUnder(element.shadowRoot, selector) : []),
  ]);
}

function isWithin(node, ancestor) {
  while (node && node !== ancestor) node = parentOf(node);
  return node === ancestor;
}

const isRendered = (element) => !UNRENDERED.has(element.localName) && styleOf(element).display !== "none";

// A styled checkbox or file input is often hidden, with its label drawn in its place.
const standInsFor = (element) =>
  element.matches("input:is([type=checkbox], [type=radio], [type=file])") ? labelElementsOf(element) : [];
const isVisible = (element) => isDrawn(element) || standInsFor(element).some(isDrawn);

function isDrawn(element) {
  if (styleOf(element).display === "contents") {
    const contents = document.createRange(); // it has no box of its own
    contents.selectNodeContents(element);
    return showsText(element) && contents.getClientRects().length > 0;
  }
  const box = element.getBoundingClientRect();
  return box.width > 0 && box.height > 0 && element.checkVisibility({ visibilityProperty: true });
}

function roleOf(element) {
  const [given] = tidy(element.getAttribute("role")).split(" ");
  if (given && given !== "none" && given !== "presentation" && !/^i?frame$/.test(element.localName)) return given;
  if (element.localName === "input") return INPUT_ROLES[element.type] ?? (element.list ? "combobox" : "textbox");
  if (element.localName === "select") return element.multiple || element.size > 1 ? "listbox" : "combobox";
  if (element.localName === "a") return element.hasAttribute("href") ? "link" : "";
  if (element.localName === "th") return headsRow(element) ? "rowheader" : "columnheader";
  if (element.isContentEditable && !element.parentElement?.isContentEditable) return "textbox";
  return TAG_ROLES[element.localName] ?? "";
}

function headsRow(cell) {
  if (cell.scope) return cell.scope.startsWith("row");
  return !cell.closest("thead") && [...cell.parentNode.children].some((one) => one.matches("td:not(:empty)"));
}

// The parts of the W3C's accessible name computation that pages use. A field's value is never part of a name.
function nameOf(element, role = roleOf(element)) {
  const ids = tidy(element.getAttribute("aria-labelledby")).split(" ");
  const sources = ids.map((id) => element.getRootNode().getElementById(id)).filter(Boolean);
  return (
    tidy(sources.map((source) => source.getAttribute("aria-label") ?? spokenText(source)).join(" ")) ||
    tidy(element.getAttribute("aria-label")) ||
    labelsOf(element).join(" ") ||
    tidy(nativeName(element)) ||
    (NAMED_BY_CONTENT.has(role) ? tidy(spokenText(element)) || innerTitle(element) : "") ||
    tidy(element.getAttribute("title")) ||
    tidy(element.getAttribute("placeholder"))
  );
}

const innerTitle = (element) => tidy([...element.querySelectorAll("[title]")].find(isDrawn)?.getAttribute("title"));

let labelsByControl = null; // for one question: `element.labels` searches the whole document each time

function labelElementsOf(element) {
  if (!labelsByControl) {
    labelsByControl = new WeakMap();
    for (const label of elementsUnder(document, "label")) {
      if (label.control) labelsByControl.set(label.control, [...labelElementsOf(label.control), label]);
    }
  }
  return labelsByControl.get(element) ?? [];
}

const labelsOf = (element) => labelElementsOf(element).map((label) => tidy(spokenText(label))).filter(Boolean);

function nativeName(element) {
  if (element.localName === "input" && /^(button|submit|reset)$/.test(element.type)) {
    return element.value || { submit: "Submit", reset: "Reset" }[element.type];
  }
  return element.getAttribute("alt") ?? element.querySelector(":scope > :is(legend, caption, title)")?.textContent;
}

function spokenText(element) {
  const spoken = (child) => {
    if (isText(child)) return child.data;
    if (!isElement(child) || !isRendered(child) || child.getAttribute("aria-hidden") === "true") return "";
    const text = child.getAttribute("aria-label") || child.getAttribute("alt") || spokenText(child);
    return isInline(child) ? text : ` ${text} `;
  };
  return childrenOf(element).map(spoken).join("");
}

// `innerText`, which by itself stops at a shadow root and leaves out the text that CSS adds.
function visibleText(root) {
  const withCssText = new WeakSet(); // each such element, and those around it
  for (let one of cssTextSelector ? [root, ...elementsUnder(root, cssTextSelector)] : []) {
    if (!cssText(one, "::before").length && !cssText(one, "::after").length) continue;
    for (; one && !withCssText.has(one); one = parentOf(one)) withCssText.add(one);
  }
  // Until the end, \0 marks a block's edge and \x01 a space that may collapse, so that indented text stays as it is.
  const read = (element) => {
    const isPlain = !hasShadows(document) || !(hasShadows(element) || element.matches("slot, :has(slot)"));
    if (isPlain && !withCssText.has(element) && element.innerText !== undefined) return element.innerText;
    const keepsSpaces = styleOf(element).whiteSpaceCollapse !== "collapse";
    const drawn = (child) => {
      if (isText(child) && !showsText(element)) return "";
      if (isText(child)) return keepsSpaces ? child.data : child.data.replace(/\s+/g, "\x01");
      if (!isElement(child) || !isRendered(child)) return "";
      if (styleOf(child).display === "table-cell") return read(child) + (child.nextElementSibling ? "\t" : "");
      return isInline(child) ? read(child) : `\0${read(child)}\0`;
    };
    return childrenOf(element).map(drawn).join("");
  };
  return read(root).replace(/[\0\x01]+/g, (gap) => (gap.includes("\0") ? "\n" : " "));
}

// A page's "show password" button changes the type, so `autocomplete` counts too, as does having once been a password.
const passwordFields = new WeakSet();
function isPassword(element) {
  if (element.type === "password" || /password/i.test(element.autocomplete ?? "")) passwordFields.add(element);
  return passwordFields.has(element);
}

const hasValue = (element) =>
  element.matches("input, textarea, select") && !/^(button|checkbox|radio|switch)$/.test(roleOf(element));

function valueOf(element) {
  if (element.localName === "select") return [...element.selectedOptions].map((option) => option.label).join(", ");
  if (!hasValue(element)) return "";
  return element.value && isPassword(element) ? MASK : element.value;
}

function isEditable(element) {
  const isField = hasValue(element) && !element.matches("select, [type=range]");
  return element.isContentEditable || (isField && !element.readOnly && !element.disabled);
}

function statesOf(element, role) {
  const aria = (name) => element.getAttribute(`aria-${name}`) === "true";
  const level = role === "heading" && (element.getAttribute("aria-level") ?? element.localName.match(/\d/)?.[0]);
  const states = {
    checked: element.checked === true || aria("checked"),
    disabled: element.matches(":disabled") || aria("disabled"),
    expanded: aria("expanded") || element.matches("details[open] > summary"),
    pressed: aria("pressed"),
    selected: element.selected === true || aria("selected"),
    [`level=${parseInt(level)}`]: Boolean(level),
  };
  return Object.keys(states).filter((name) => states[name]);
}
