import { join } from 'node:path';

export const resolveProjectPath = (path) => join(import.meta.dirname, `../../${path}`);
