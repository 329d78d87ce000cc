// MapReduce mode: the size of a directory tree. Each directory is a subtask that spawns one subtask per subdirectory.
import { readdir, stat } from 'node:fs/promises';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { agg, aggregate, job, once, subtasks } from 'millrace';

export default job({
  name: 'map-reduce',
  params: { root: fileURLToPath(new URL('../src', import.meta.url)) },
  flow: ({ root }) =>
    once(() => [root]).pipe(
      subtasks(async (directory, ctx) => {
        const sizes: number[] = [];
        for (const entry of await readdir(directory, { withFileTypes: true })) {
          const path = join(directory, entry.name);
          if (entry.isDirectory()) ctx.spawn(path);
          else if (entry.isFile()) sizes.push((await stat(path)).size);
        }
        return { files: sizes.length, bytes: sizes.reduce((sum, size) => sum + size, 0) };
      }),
      aggregate({
        directories: agg.count(),
        files: agg.sum((directory) => directory.files),
        bytes: agg.sum((directory) => directory.bytes),
      }),
    ),
});
