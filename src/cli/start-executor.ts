/** Bootstrap of an executor thread. Runs the bundle with the bytecode that the worker process has cached. */
import { join } from 'node:path';
import { runBundle } from '../base/code-cache.ts';

runBundle(join(__dirname, 'executor-main.cjs'), require);
