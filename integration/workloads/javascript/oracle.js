// Burns CPU under a stack that it prints first, as V8 itself sees it.
"use strict";
const { writeSync } = require("node:fs");

let isReporting = false;
let sink = 1;

function report() {
  Error.stackTraceLimit = Infinity;
  Error.prepareStackTrace = (_, sites) => sites;
  const sites = new Error().stack.slice(1).filter((site) => site.getFileName());
  const describe = (site) => [site.getFunctionName() || "(anonymous)", site.getFileName(), site.getLineNumber()];
  writeSync(1, `stack\t${sites.reverse().flatMap(describe).join("\t")}\n`);
  return 0;
}

function spin(seed) {
  let value = seed + sink;
  for (let round = 0; round < 2000; round++) {
    value = (Math.imul(value, 1103515245) + (value >>> 7)) | 0;
  }
  sink = value & 0xffff;
  return 0;
}

function probe() {
  return spin(isReporting ? report() : 0);
}

/** Runs a scene so often that each compiler has its turn. The first run prints the stack. */
function play(milliseconds, scene) {
  const end = Date.now() + milliseconds * Number(process.env.SLOWNESS ?? 1);
  for (isReporting = true; isReporting || Date.now() < end; isReporting = false) {
    scene();
  }
}

module.exports = { play, probe };
