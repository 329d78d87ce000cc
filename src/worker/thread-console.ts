/**
 * Writes a thread's output directly to the process's standard error. Node relays it through the main thread only when
 * the writing thread is idle, so the last lines before an infinite loop or a crash would be lost.
 */
import { Console } from 'node:console';
import { writeSync } from 'node:fs';
import { Writable } from 'node:stream';

const STDERR_FD = 2;

function writeAll(bytes: Buffer): void {
  for (let offset = 0; offset < bytes.length;) {
    try {
      offset += writeSync(STDERR_FD, bytes, offset);
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code !== 'EAGAIN') return;
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1);
    }
  }
}

export function redirectOutput(): void {
  const output = new Writable({
    write(chunk: Buffer, _encoding, callback) {
      writeAll(chunk);
      callback();
    },
  });
  for (const name of ['stdout', 'stderr']) Object.defineProperty(process, name, { value: output });
  Object.assign(console, new Console(output));
}
