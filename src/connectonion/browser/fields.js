// Form fields: which one a loose label stands for, which options are a list's own, and what a field holds.

const FIELD = "input:not([type=hidden]), textarea, select, [contenteditable], [role=textbox], [role=combobox]";
const isFileInput = (element) => element.matches("input[type=file]");
const isShownField = (element) => element.matches(FIELD) && (isVisible(element) || isFileInput(element));
const isUnlabelled = (field) => !field.matches("[aria-label], [aria-labelledby]") && !labelsOf(field).length;

// The fields, and the elements with text of their own, in the order in which they are read.
function textsAndFields(element) {
  if (isShownField(element)) return [element];
  if (!isRendered(element) || CONTROLS.has(roleOf(element))) return [];
  const parts = childrenOf(element).flatMap((child) => {
    if (isText(child)) return /[\p{L}\p{N}]/u.test(child.data) ? [element] : [];
    return isElement(child) ? textsAndFields(child) : [];
  });
  return parts.filter((part, at) => part !== parts[at - 1]);
}

// The field that some text labels only by standing next to it. Both neighbours, if nothing shows which is meant.
function fieldsBeside(label) {
  let around = label;
  while (around && !elementsUnder(around, FIELD).some(isShownField)) around = parentOf(around);
  if (!around) return [];
  const all = textsAndFields(around);
  const own = (part) => isWithin(part, label) && !part.matches(FIELD);
  const [first, last] = [all.findIndex(own), all.findLastIndex(own)];
  const isFree = (at) => Boolean(all[at]?.matches(FIELD)) && isUnlabelled(all[at]);
  const isWords = (at) => Boolean(all[at]) && !all[at].matches(FIELD);
  // Follow the run of fields and texts that take turns. If it ends in a field, its labels are on the other side.
  const endsInField = (at, step) => {
    while (isFree(at) && isWords(at + step)) at += 2 * step;
    return isFree(at);
  };
  // Of two fields in a row, as under a row of headings, the nearer need not be the right one.
  const sides = [[first - 1, -1], [last + 1, 1]].filter(([at, step]) => isFree(at) && !isFree(at + step));
  const sure = sides.filter(([at, step]) => endsInField(at, step));
  return first < 0 ? [] : (sure.length ? sure : sides).map(([at]) => all[at]);
}

// The fields with no label of their own that are in a group of this name, or else next to this text.
function looselyLabelled(wanted, suits) {
  const isPlain = (element) => !controlAround(element) && !element.closest("label")?.control;
  const groups = elementsUnder(document, "[aria-label], [aria-labelledby], fieldset");
  const named = groups.filter((group) => isPlain(group) && isVisible(group) && namesOf(group).includes(wanted));
  const inside = named.flatMap((group) => elementsUnder(group, FIELD).filter(isShownField).filter(isUnlabelled));
  const spellings = [wanted, ...[":", " :", "*", " *", ":*", ": *"].map((mark) => wanted + mark)];
  const labels = () => byWholeText(...spellings).filter((text) => isPlain(text) && !takesPointer(text));
  const isBehind = outOfReach();
  const found = inside.length ? inside : labels().flatMap(fieldsBeside);
  return [...new Set(found)].filter((field) => suits(field) && !isBehind(field));
}

// The file input that an element is, labels, or is the only one inside it.
function fileInputOf(element) {
  const own = element.control ?? element;
  const inputs = isFileInput(own) ? [own] : elementsUnder(element, "input[type=file]");
  return inputs.length === 1 && !inputs[0].disabled ? inputs[0] : null;
}

const shownOptions = () => elementsUnder(document, "[role=option]").filter(isVisible);
let otherOptions = new WeakSet(); // those that showed before a list was opened, and so are not its own

// The options of a list that the page draws itself: those that it holds or points to, or else those that it opened.
function optionsOf(control) {
  const box = control.closest("[role=combobox]") ?? control;
  const pointers = [control, box, ...box.querySelectorAll("[aria-controls], [aria-owns]")];
  const ids = pointers.flatMap((one) => ["aria-controls", "aria-owns"].map((name) => one.getAttribute(name))).join(" ");
  const lists = [box, ...ids.split(/\s+/).map((id) => box.getRootNode().getElementById?.(id)).filter(Boolean)];
  const own = shownOptions().filter((option) => lists.some((list) => isWithin(option, list)));
  const isKnown = own.length || lists.length > 1 || roleOf(control) === "listbox";
  return isKnown ? own : shownOptions().filter((option) => !otherOptions.has(option));
}

// Note which options belong to other lists. Says whether the control's own are already showing.
function beginChoosing(control) {
  const isOpen = Boolean(control.closest("[aria-expanded=true]:is([role=combobox], [aria-haspopup])"));
  const isAnothers = (option) => {
    const list = option.closest("[role=listbox]");
    return list && ![nameOf(control), ""].includes(nameOf(list));
  };
  otherOptions = new WeakSet(shownOptions().filter((option) => !isOpen || isAnothers(option)));
  return optionsOf(control).length > 0;
}

// Put a slider one step short of a value, and return the key that takes it there. Many pages save a slider only when
// a key or the mouse is released.
function stepShortOf(slider, text) {
  const model = slider.cloneNode();
  model.value = text;
  const wanted = model.value;
  let key = "Shift"; // which moves nothing, for a slider without steps
  if (model.step !== "any") {
    model.stepDown();
    key = model.value === wanted ? (model.stepUp(), "ArrowDown") : "ArrowUp";
  }
  // Through the prototype, since React ignores an event for a value that was set through the element.
  Object.getOwnPropertyDescriptor(Object.getPrototypeOf(model), "value").set.call(slider, model.value);
  for (const type of key === "Shift" ? ["input", "change"] : ["input"]) {
    slider.dispatchEvent(new Event(type, { bubbles: true, composed: true }));
  }
  slider.focus();
  return key;
}

function heldBy(field) {
  const value = field.isContentEditable ? field.innerText : String(field.value ?? "");
  return { value, type: isPassword(field) ? "password" : (field.type ?? "") };
}
