import { readFileSync } from 'node:fs';
import os from 'node:os';
import { resolveProjectPath } from './paths.mjs';
import { runProcess } from './process.mjs';

/** Describes the hardware and software versions, which are needed to interpret the measurements. */
export async function describeMachine(peers) {
  const { version } = JSON.parse(readFileSync(resolveProjectPath('package.json'), 'utf8'));
  const commit = await runProcess('git', ['describe', '--always', '--dirty'], { cwd: resolveProjectPath('') }).then(
    ({ stdout }) => ` (${stdout.trim()})`,
    () => '',
  );
  return {
    hardware: {
      cpu: os.cpus()[0]?.model.trim() ?? 'Unknown CPU',
      cores: os.availableParallelism(),
      memoryBytes: os.totalmem(),
      system: `${os.type()} ${os.release()} ${os.arch()}`,
    },
    versions: {
      Millrace: version + commit,
      Node: process.versions.node,
      ...Object.fromEntries(Object.values(peers).map((peer) => [peer.label, peer.version])),
    },
  };
}
