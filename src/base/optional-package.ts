import { createRequire } from 'node:module';
import { resolve } from 'node:path';
import { MillraceError } from './errors/errors.ts';

/**
 * Returns the loader of an optional peer dependency, which may be installed in the working directory or beside Millrace.
 * If it is missing, the hint says to install all of `requiredPackages`.
 */
export function createPackageLoader<T>(name: string, requiredPackages = [name]): (featureName: string) => T {
  let cachedModule: T | undefined;
  return (featureName) => {
    if (cachedModule) return cachedModule;
    const require = createRequire(import.meta.url);
    let path: string;
    try {
      path = require.resolve(name, { paths: [resolve(), ...(require.resolve.paths(name) ?? [])] });
    } catch {
      throw new MillraceError('BAD_JOB', `${featureName} needs the package ${name}, which is not installed.`, {
        hint: `Run: npm install ${requiredPackages.join(' ')}`,
      });
    }
    cachedModule = require(path) as T;
    return cachedModule;
  };
}
