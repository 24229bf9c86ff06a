// Loads the module in argv[2], and makes the calls that stdin lists in JSON. Each gives its outputs
// or its error.
import { readFileSync } from "node:fs";

const { load, inputs } = await import(process.argv[2]);
const model = await load(), { calls, sizes } = JSON.parse(readFileSync(0));
const state = model.makeState?.(sizes);
const mapped = (tensors, change) =>
  Object.fromEntries(Object.entries(tensors).map(([name, { data, dims }]) =>
    [name, { data: change(data, name), dims }]));
const typed = (data, name) => {
  const { type } = inputs.find((x) => x.name === name);
  return type.from(data, type === BigInt64Array ? BigInt : Number);
};
const results = calls.map((feed) => {
  try {
    return mapped(model.run(mapped(feed, typed), state), (data) => Array.from(data, Number));
  } catch (error) {
    return error.message;
  }
});
console.log(JSON.stringify(results));
