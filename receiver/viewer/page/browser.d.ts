// Every browser has had these since 2023, but Debian 12's TypeScript does not know them.
declare var CompressionStream: new (format: "gzip") => GenericTransformStream;
declare var DecompressionStream: new (format: "gzip") => GenericTransformStream;
interface CanvasPath {
  roundRect(x: number, y: number, width: number, height: number, radius: number): void;
}
// Only browsers since 2025 have this.
interface Uint8ArrayConstructor {
  fromBase64?(text: string): Uint8Array;
}
