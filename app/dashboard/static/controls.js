// Labelled form controls. By default, a control writes its value to the query parameter `name`.

import { h } from "./dom.js";
import { updateQuery } from "./router.js";

const createQuerySetter = (name) => (value) => updateQuery({ [name]: value || null });

/** Render a `<select>` of `[value, text]` options, adding `selected` if it is not among them. */
export function renderSelect(
  label,
  name,
  options,
  selected = "",
  onChange = createQuerySetter(name),
) {
  const selectedValue = String(selected);
  const isListed = options.some(([value]) => value === selectedValue);
  const allOptions = isListed ? options : [...options, [selectedValue, selectedValue]];
  const optionElements = allOptions.map(([value, text]) =>
    h("option", { value, selected: value === selectedValue }, text),
  );
  const onchange = ({ target }) => onChange(target.value);
  return h("label.control", h("span", label), h("select", { name, onchange }, optionElements));
}

/** Render an `<input>` that calls `onChange` with its trimmed value. */
export function renderInput(
  label,
  name,
  value,
  attributes = {},
  onChange = createQuerySetter(name),
) {
  const onchange = ({ target }) => onChange(target.value.trim());
  const input = h("input", {
    name,
    value,
    onchange,
    autocomplete: "off",
    spellcheck: "false",
    ...attributes,
  });
  return h("label.control", h("span", label), input);
}
