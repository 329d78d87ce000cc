import { defineSubtaskTests } from './subtask-suite.ts';

defineSubtaskTests();
