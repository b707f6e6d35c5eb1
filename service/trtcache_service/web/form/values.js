// Turns what is typed into fields into the JSON that the service takes.

import { Problem } from "../service/problem.js";

export const invalid = (detail) => new Problem({ code: "invalid_options", detail });

const isObject = (value) => value !== null && typeof value === "object" && !Array.isArray(value);

export const lines = (text) =>
  text
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);

// Parses one name=value on each line.
export function labelsOf(text) {
  const pairs = lines(text).map((line) => line.split("="));
  return Object.fromEntries(pairs.map(([name, ...value]) => [name.trim(), value.join("=").trim()]));
}

export function parsed(text) {
  let value;
  try {
    value = JSON.parse(text.trim() || "{}");
  } catch (error) {
    throw invalid(`The JSON field cannot be read: ${error.message}`);
  }
  if (!isObject(value)) throw invalid("The JSON field must hold an object, in braces.");
  return value;
}

// Drops the members that are empty, at every depth.
export function pruned(options) {
  const isEmpty = (value) =>
    value === undefined || value === "" || (typeof value === "object" && Object.keys(value).length === 0);
  const members = Object.entries(options).map(([name, value]) => [name, isObject(value) ? pruned(value) : value]);
  return Object.fromEntries(members.filter(([, value]) => !isEmpty(value)));
}

export function merged(base, over) {
  const join = ([name, value]) => [
    name,
    Object.hasOwn(base, name) && isObject(base[name]) && isObject(value) ? merged(base[name], value) : value,
  ];
  return { ...base, ...Object.fromEntries(Object.entries(over).map(join)) };
}
