/** Entry point of an executor thread. Provides the `millrace` and `rxjs` modules that a job's bundle imports. */
import { createRequire } from 'node:module';
import { type MessagePort, parentPort } from 'node:worker_threads';
import * as rxjs from 'rxjs';
import * as operators from 'rxjs/operators';
import * as millrace from '../../dsl/index.ts';
import * as nats from '../../dsl/nats.ts';
import * as postgres from '../../dsl/postgres.ts';
import { Executor } from '../worker/executor.ts';
import { redirectOutput } from '../worker/thread-console.ts';

redirectOutput();
process.setSourceMapsEnabled(true);
Reflect.set(globalThis, Symbol.for('millrace.modules'), {
  millrace,
  nats,
  postgres,
  rxjs,
  'rxjs-operators': operators,
});
Reflect.set(globalThis, Symbol.for('millrace.require'), createRequire(import.meta.url));

const port = parentPort as MessagePort;
const executor = new Executor((envelope, transfer) => port.postMessage(envelope, { transfer }));
port.on('message', (envelope) => executor.host.receive(envelope));
