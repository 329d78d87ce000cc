/** Bootstrap of the `millrace` command. Forks a worker first, because worker start-up is the slowest step. */
import { join } from 'node:path';
import { startStandbyWorker } from '../cluster/worker-child.ts';

if (['run', 'explain'].includes(process.argv[2])) startStandbyWorker();

const { cacheBytecode, runBundle } = require('../base/code-cache.ts') as typeof import('../base/code-cache.ts');
const bundle = join(__dirname, 'cli-main.cjs');
cacheBytecode(bundle);
runBundle(bundle, require);
