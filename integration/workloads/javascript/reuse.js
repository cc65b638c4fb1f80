// Compiles and drops one function after another, each under a name that its thread has too.
"use strict";
const vm = require("node:vm");

for (let number = 100; number < 160; number++) {
  const source = `(function job${number}() {
    const work${number} = (value) => {
      for (let round = 0; round < 600; round++) value = (Math.imul(value, 31) + (value >>> 7)) | 0;
      return value;
    };
    let sum = 0;
    for (let call = 0; call < 20000; call++) sum ^= work${number}(call);
    return sum;
  })`;
  process.title = `job${number}`;
  vm.runInThisContext(source, { filename: `job${number}.js` })();
  globalThis.gc();
}
