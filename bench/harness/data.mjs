import { existsSync, renameSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { resolveProjectPath } from './paths.mjs';
import { runProcess } from './process.mjs';

/** Generates the input files if they are missing. The directory is renamed to its final path only when complete. */
export async function ensureData(workDirectory, scale, seed) {
  const name = `scale-${scale}-seed-${seed}`;
  const dir = join(workDirectory, name);
  if (!existsSync(dir)) {
    console.error(`Generating ${dir}`);
    const partialDirectory = `${dir}.partial`;
    rmSync(partialDirectory, { recursive: true, force: true });
    await runProcess(process.execPath, [
      resolveProjectPath('bench/make-data.mjs'),
      partialDirectory,
      String(scale),
      String(seed),
    ]);
    renameSync(partialDirectory, dir);
  }
  return { name, dir, scale, seed };
}
