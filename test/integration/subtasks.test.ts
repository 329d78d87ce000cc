import { defineSubtaskTests } from '../e2e/server/subtask-suite.ts';
import { createDatabase } from './support.ts';

defineSubtaskTests(createDatabase);
