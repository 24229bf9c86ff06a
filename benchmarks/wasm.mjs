// Times a build and onnxruntime-web by turns, for benchmarks/wasm.py. stdin has the job in JSON.
import { readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";

const job = JSON.parse(readFileSync(0));
const ort = createRequire(`${job.packages}/`)("onnxruntime-web");
const { load, inputs, outputs } = await import(job.module);
ort.env.wasm.numThreads = 1;
const externalData = job.data.map((path) => ({ path: path.split("/").pop(), data: readFileSync(path) }));
const session = await ort.InferenceSession.create(readFileSync(job.model), { externalData });
const model = await load(), feed = {};
inputs.forEach(({ name, type }, i) => {
  const bytes = new Uint8Array(readFileSync(`${job.folder}/input${i}`));
  feed[name] = new ort.Tensor(new type(bytes.buffer), job.shapes[name]);
});

/** The seconds for one call, in the fastest of a few batches of at least 5 ms. */
async function turn(call) {
  let best = Infinity;
  for (let batch = 0; batch < 2; batch++) {
    const start = performance.now();
    let count = 0;
    for (; performance.now() - start < 5; count++) await call();
    best = Math.min(best, (performance.now() - start) / count / 1000);
  }
  return best;
}

// The first turns go to V8's optimising compiler.
const calls = { ours: () => model.run(feed), theirs: () => session.run(feed) };
const times = { ours: [], theirs: [] }, end = performance.now() + 1000 * job.seconds;
while (times.ours.length < job.rounds + 2 || performance.now() < end)
  for (const name in calls) times[name].push(await turn(calls[name]));
const results = calls.ours();
outputs.forEach(({ name }, i) => writeFileSync(`${job.folder}/output${i}`, results[name].data));
console.log(JSON.stringify([times.ours.slice(2), times.theirs.slice(2)]));
