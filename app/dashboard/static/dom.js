// Creates and updates DOM elements. A string becomes a text node and is never parsed as HTML.

const EVENT_HANDLERS = ["onclick", "onchange", "onsubmit"];

const isOmitted = (value) => value === null || value === undefined || value === false;

/**
 * Create an element in hyperscript notation: `h("a.muted", { href }, "text", node, [nodes])`.
 * The attributes are optional. `null`, `undefined` and `false` omit an attribute or a child.
 */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (EVENT_HANDLERS.includes(name)) element[name] = value;
    else if (!isOmitted(value)) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) if (!isOmitted(child)) element.append(child);
  return element;
}

/**
 * Set `styles` on `element` and return it. This uses the CSSOM, because the content security
 * policy blocks `style` attributes.
 */
export function setStyles(element, styles) {
  Object.assign(element.style, styles);
  return element;
}

/**
 * Update the children of `target` in place to match those of `source`, preserving focus, selection,
 * scroll positions and open `<details>`. With `skipFocusedControl`, the form control that has the
 * focus is not updated, so it keeps what the user has typed.
 */
export function patchChildren(target, source, { skipFocusedControl = false } = {}) {
  const newNodes = [...source.childNodes];
  while (target.childNodes.length > newNodes.length) target.lastChild.remove();
  newNodes.forEach((newNode, index) => {
    const oldNode = target.childNodes[index];
    if (!oldNode) target.append(newNode);
    else if (oldNode.nodeName !== newNode.nodeName) oldNode.replaceWith(newNode);
    else if (newNode instanceof Element) patchElement(oldNode, newNode, skipFocusedControl);
    else if (oldNode.data !== newNode.data) oldNode.data = newNode.data;
  });
}

/** Copy the attributes, event handlers, children and value of `source` to `target`. */
function patchElement(target, source, skipFocusedControl) {
  const isControl = target.matches("input, select, textarea");
  if (isControl && skipFocusedControl && target === document.activeElement) return;
  const { value } = source;
  for (const name of new Set([...target.getAttributeNames(), ...source.getAttributeNames()])) {
    const newAttribute = source.getAttribute(name);
    if (name === "open" || newAttribute === target.getAttribute(name)) continue;
    if (name === "style") target.style.cssText = source.style.cssText;
    else if (newAttribute === null) target.removeAttribute(name);
    else target.setAttribute(name, newAttribute);
  }
  for (const name of EVENT_HANDLERS) target[name] = source[name];
  patchChildren(target, source, { skipFocusedControl });
  if (isControl && target.value !== value) target.value = value;
}
