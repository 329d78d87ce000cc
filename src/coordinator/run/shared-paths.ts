import { MillraceError } from '../../base/errors/errors.ts';
import { isS3 } from '../../files/file-systems.ts';
import type { WorkerHandle } from '../workers/worker-handle.ts';

/** With remote workers, throws unless every worker can access each local path, as on a shared file system. */
export async function checkSharedPaths(workers: WorkerHandle[], paths: string[]): Promise<void> {
  const localPaths = paths.filter((path) => !isS3(path));
  if (localPaths.length === 0 || !workers.some(({ host }) => host.isRemote)) return;
  const checkWorker = async ({ rpc, host }: WorkerHandle) => {
    const missingPath = await rpc.call('findMissingPath', localPaths);
    if (missingPath === undefined) return;
    throw new MillraceError('BAD_JOB', `The worker ${host.name} cannot access ${missingPath}, which the run uses.`, {
      hint: 'Mount that directory at the same absolute path on every worker, or use an s3:// URL.',
    });
  };
  await Promise.all(workers.map(checkWorker));
}
