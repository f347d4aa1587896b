// This model was written by keras_rnn. The declarations beside this file say how to call it.
const MODEL = JSON.parse($description);
const TYPES = { float32: Float32Array, float64: Float64Array, int32: Int32Array, bool: Uint8Array };

// Weights are floats that mostly have the same few exponents, so a word of the WebAssembly takes
// little more than four digits to the base 92. Its first digit says how many.
function unpack(text) {
  const words = new Uint32Array(Math.ceil((MODEL.skipped + MODEL.bytes) / 4));
  const digit = (code) => code - 32 - (code > 34) - (code > 60) - (code > 92);
  for (let i = 0, at = 0; i < words.length; ++i) {
    const first = digit(text.charCodeAt(at++));
    const [lowest, count, start] = MODEL.tiers.find((tier) => first >= tier[0]);
    let value = first - lowest;
    for (let k = 1; k < count; ++k) value = value * 92 + digit(text.charCodeAt(at++));
    const exponent = MODEL.exponents[start + Math.floor(value / 2 ** 24)];
    words[i] = ((value & 0x800000) << 8) | (exponent << 23) | (value & 0x7fffff);
  }
  return new Uint8Array(words.buffer, MODEL.skipped, MODEL.bytes);
}

/** Compiles the model. It fetches nothing, so it also works in an AudioWorklet. */
export async function load() {
  const { exports } = (await WebAssembly.instantiate(unpack(PACKED))).instance;
  const memory = exports.memory.buffer;
  const ends = [...MODEL.inputs, ...MODEL.outputs].map((end, index) => ({
    ...end,
    type: TYPES[end.dtype],
    view: new TYPES[end.dtype](memory, exports.address(index), end.size),
  }));
  const inputs = ends.slice(0, MODEL.inputs.length), outputs = ends.slice(MODEL.inputs.length);
  const state = new Uint8Array(memory, exports.address(ends.length), exports.state_bytes());
  const timed = inputs.findIndex((end) => end.hasTime);
  let owner = null; // This is the saved state of the stream whose state is in the memory.

  // One array stands for itself, and several come in an array.
  const item = (arrays, index, ends) => (ends.length > 1 ? arrays?.[index] : arrays);
  const sizeOf = (end, steps) => (end.hasTime ? end.size * steps : end.size);

  function check(arrays, ends, steps) {
    for (let i = 0; i < ends.length; ++i) {
      const end = ends[i], array = item(arrays, i, ends), size = sizeOf(end, steps);
      if (array?.length !== size || typeof array[0] !== "number") {
        throw new RangeError(`'${end.name}' must be an array of ${size} numbers. Received: ${array?.length ?? array}`);
      }
      for (let k = 0; end.limits && k < size; ++k) {
        const x = array[k];
        if (x >= end.limits[0] && x < end.limits[1] && Number.isInteger(x)) continue;
        throw new RangeError(`'${end.name}' must hold whole numbers from ${end.limits[0]} to ${end.limits[1] - 1}. Received: ${x}`);
      }
    }
  }

  function newOutputs(steps) {
    const arrays = outputs.map((end) => new end.type(sizeOf(end, steps)));
    return arrays.length > 1 ? arrays : arrays[0];
  }

  // It copies number by number, since a part of an array would be a new object.
  function advance(given, results, steps) {
    check(given, inputs, steps);
    check(results, outputs, steps);
    for (let step = 0; step < steps; ++step) {
      for (let i = 0; i < inputs.length; ++i) {
        const { view, size, hasTime } = inputs[i], from = item(given, i, inputs);
        for (let k = 0, at = hasTime ? step * size : 0; k < size; ++k) view[k] = from[at + k];
      }
      if (exports.advance()) throw new RangeError("The model has computed an index that is out of range.");
      for (let i = 0; i < outputs.length; ++i) {
        const { view, size, hasTime } = outputs[i], to = item(results, i, outputs);
        for (let k = 0, at = hasTime ? step * size : 0; k < size; ++k) to[at + k] = view[k];
      }
    }
    return results;
  }

  function stream() {
    if (!MODEL.streams) throw new TypeError("This module has no streams. Export it with streaming=True.");
    const saved = new Uint8Array(state.length);
    function enter() {
      if (owner === saved) return;
      owner?.set(state);
      state.set((owner = saved));
    }
    return {
      step(frame, results = newOutputs(1)) {
        enter();
        return advance(frame, results, 1);
      },
      run(frames, results) {
        const size = inputs[timed].size, length = item(frames, timed, inputs)?.length;
        if (!(length > 0 && length % size === 0)) {
          throw new RangeError(`'${inputs[timed].name}' must hold a multiple of ${size} numbers. Received: ${length}`);
        }
        enter();
        return advance(frames, results ?? newOutputs(length / size), length / size);
      },
      reset() {
        (owner === saved ? state : saved).fill(0);
      },
    };
  }

  const whole = MODEL.streams && MODEL.predicts ? stream() : null;
  function predict(window, results) {
    if (!MODEL.predicts) throw new TypeError("A stream of this model differs from a whole window. Export it without streaming=True.");
    whole?.reset();
    return whole ? whole.run(window, results) : advance(window, results ?? newOutputs(1), 1);
  }

  const described = (end) => ({ name: end.name, shape: end.shape, type: end.type });
  const { streams, frames, delay, metadata } = MODEL;
  return { stream, predict, streams, frames, delay, metadata, inputs: inputs.map(described), outputs: outputs.map(described) };
}

const PACKED = $packed;
