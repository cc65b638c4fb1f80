// Calls WebAssembly, which calls back. Usage: prices.js MODULE MILLISECONDS
"use strict";
const { readFileSync } = require("node:fs");

function ask(item) {
  let value = item;
  for (let round = 0; round < 5000; round++) {
    value = (Math.imul(value, 1103515245) + (value >>> 7)) | 0;
  }
  return value;
}

function serve(shop, end) {
  while (Date.now() < end) {
    shop.total(50);
  }
}

const code = new WebAssembly.Module(readFileSync(process.argv[2]));
serve(new WebAssembly.Instance(code, { env: { ask } }).exports, Date.now() + Number(process.argv[3]));
