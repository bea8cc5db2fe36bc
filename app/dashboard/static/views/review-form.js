// The review form, generated from a feedback type's JSON Schema. Choices have keyboard shortcuts.

import { renderMutedText, renderNote } from "../components.js";
import { h } from "../dom.js";
import { capitalizeText, formatIdentifier } from "../format.js";

const MAX_SCALE_LENGTH = 11;

/** Return a field's schema with `$ref` resolved and the `null` alternative of `anyOf` removed. */
function resolveFieldSchema(field, rootSchema) {
  const innerSchema = field.$ref
    ? rootSchema.$defs?.[field.$ref.split("/").at(-1)]
    : field.anyOf?.find((alternative) => alternative.type !== "null");
  if (!innerSchema) return field;
  const { title, description } = field;
  return { ...resolveFieldSchema(innerSchema, rootSchema), title, description };
}

/** Return a field's choices as `{ value, label, shortcut }`, or `undefined` for free-form input. */
function getChoices(field) {
  if (field.type === "boolean") {
    return [
      { value: true, label: "Yes", shortcut: "y" },
      { value: false, label: "No", shortcut: "n" },
    ];
  }
  const values = field.enum ?? ("const" in field ? [field.const] : getScaleValues(field));
  // A small integer is its own shortcut. Other choices are numbered from 1.
  const hasSmallIntegers = values?.every(
    (value) => Number.isInteger(value) && value >= 0 && value <= 10,
  );
  return values?.map((value, index) => {
    const number = hasSmallIntegers ? value : index + 1;
    return { value, label: String(value), shortcut: number < 10 ? String(number) : null };
  });
}

/** Return all values of an integer field with at most `MAX_SCALE_LENGTH`, or else `undefined`. */
function getScaleValues({ type, minimum, maximum, exclusiveMinimum, exclusiveMaximum }) {
  const first = Math.ceil(minimum ?? Math.floor(exclusiveMinimum) + 1);
  const length = Math.floor(maximum ?? Math.ceil(exclusiveMaximum) - 1) - first + 1;
  // The length is NaN if a bound is missing.
  if (type !== "integer" || Number.isNaN(length) || length > MAX_SCALE_LENGTH) return undefined;
  return Array.from({ length }, (_, index) => first + index);
}

/** Render radio buttons, a text area or a number input, depending on the schema `field`. */
function renderControl(name, field, required, initialValue) {
  const choices = getChoices(field);
  if (choices) {
    if (!required) choices.push({ value: null, label: "Leave empty", shortcut: "-" });
    const renderChoice = ({ value, label, shortcut }) =>
      h(
        "label",
        h("input", {
          type: "radio",
          name,
          required,
          value: JSON.stringify(value),
          checked: value === initialValue,
          "data-shortcut": shortcut,
        }),
        shortcut && shortcut !== label && h("kbd", shortcut),
        label,
      );
    return h("div.choices", choices.map(renderChoice));
  }
  const attributes = { name, required, "aria-label": formatIdentifier(name) };
  if (field.type === "string") {
    return h("textarea", { ...attributes, maxlength: field.maxLength }, initialValue);
  }
  const step = field.type === "integer" ? 1 : "any";
  const constraints = { step, min: field.minimum, max: field.maximum };
  return h("input", { ...attributes, ...constraints, type: "number", value: initialValue });
}

/** Render a `<fieldset>` for each property of `schema`, filled in from `initialValues` if set. */
export const renderFieldsets = (schema, initialValues) =>
  Object.entries(schema.properties).map(([name, property]) => {
    const field = resolveFieldSchema(property, schema);
    const isKeyRequired = Boolean(schema.required?.includes(name));
    const isNullable = property.anyOf?.some((alternative) => alternative.type === "null");
    const isValueRequired = isKeyRequired && !isNullable;
    const title = field.title ?? capitalizeText(formatIdentifier(name));
    return h(
      "fieldset",
      {
        tabindex: -1,
        "data-required": isValueRequired,
        "data-null-if-empty": isKeyRequired && isNullable && name,
      },
      h("legend", title, !isValueRequired && renderMutedText(" (optional)")),
      field.description && renderNote(field.description),
      renderControl(name, field, isValueRequired, initialValues?.[name]),
    );
  });

/**
 * Return the form's input as a value of the feedback type. An empty field is omitted, or `null` if
 * the schema requires its key.
 */
export function readFormValue(form) {
  const nullEntries = [...form.querySelectorAll("[data-null-if-empty]")].map((fieldset) => [
    fieldset.dataset.nullIfEmpty,
    null,
  ]);
  const filledEntries = [...form.querySelectorAll(":checked, [type=number], textarea")]
    .filter(({ value, type }) => value !== "" && !(type === "radio" && value === "null"))
    .map(({ name, type, value }) => {
      const parseValue = { radio: JSON.parse, number: Number }[type] ?? String;
      return [name, parseValue(value)];
    });
  return Object.fromEntries([...nullEntries, ...filledEntries]);
}

/**
 * Focus the input in `fieldset`, or the submit button if there is no `fieldset`. For radio buttons
 * the fieldset itself is focused, so that the arrow keys still scroll the conversation.
 */
export function focusField(form, fieldset) {
  const input = fieldset?.querySelector("[type=number], textarea");
  (input ?? fieldset ?? form.querySelector("button.primary")).focus({ preventScroll: true });
}

/**
 * Select the choice that has `shortcut`, and focus the next field that is required or has choices.
 * The search starts at the focused field, or runs backwards from the last field if none is focused.
 * Returns whether a choice has that shortcut.
 */
export function selectChoice(form, shortcut) {
  const fieldsets = [...form.querySelectorAll("fieldset")];
  const focusedIndex = fieldsets.findIndex((fieldset) => fieldset.contains(document.activeElement));
  const searchOrder =
    focusedIndex < 0 ? fieldsets.toReversed() : [...fieldsets.slice(focusedIndex), ...fieldsets];
  const radioButton = searchOrder
    .flatMap((fieldset) => [...fieldset.querySelectorAll("[data-shortcut]")])
    .find((input) => input.dataset.shortcut === shortcut);
  if (!radioButton) return false;
  radioButton.checked = true;
  const nextFieldset = fieldsets
    .slice(fieldsets.indexOf(radioButton.closest("fieldset")) + 1)
    .find((fieldset) => fieldset.matches("[data-required], :has(.choices)"));
  focusField(form, nextFieldset);
  return true;
}
