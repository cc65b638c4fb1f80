// So many functions that some lie at the very end of a page of the heap, and that neighbours differ in few bits.
// Each runs for a moment, deep in a stack.
"use strict";
const { runInThisContext } = require("node:vm");

const STACKS = 200;
const SCRIPTS_IN_A_STACK = 23;

function spin() {
  let value = 1;
  for (const end = Date.now() + 8; Date.now() < end; ) value = (value * 3) | 0;
  return value;
}

const outermost = [];
for (let script = 0; script < STACKS * SCRIPTS_IN_A_STACK; script++) {
  // Scripts of one length would fill every page alike. Each stack gets one of every length, and so 483 frames.
  const depth = 10 + (script % 23);
  const links = Array.from({ length: depth }, (_, link) => `function f${link}() { return f${link + 1}() + 1; }`);
  const around = runInThisContext(`(f${depth}) => { ${links.join("\n")}\nreturn f0; } // ${script}`);
  outermost[script % STACKS] = around(outermost[script % STACKS] ?? spin);
}
for (const first of outermost) first();
