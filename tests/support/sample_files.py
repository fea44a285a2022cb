"""Small model files that contain every node type of their format."""

NET_SAMPLE = r"""% a "comment
net { node_size = (80 40); HR_Desc = "100% {odd}; \"text\""; }
node A { label = "Cause"; states = ("no" "5% \"yes\""); }
discrete node B { states = ("" "" ""); subtype = number; state_values = (1 2 4); }
node C { subtype = boolean; }
continuous node X { }
continuous node Y { }
potential (A) { data = ( 10 90 ); experience = (100); }
potential (B | A) {
  data = (( 1 1 2 )  % A=no
          ( 0 1 0 ));
}
potential (C | A B) {
  model_nodes = (A);
  model_data = ( B > 1, NoisyOR (B == 2, 0.2, B == 4, 0.5, true, 0.9) );
}
potential (X) { data = normal ( -1, 4 ); }
potential (Y | X A) { data = ( normal ( 2 - 0.5 * X, 0.25 ) normal ( X, 0 ) ); }
"""

XDSL_SAMPLE = """<?xml version="1.0" encoding="ISO-8859-1"?>
<smile version="1.0" id="Test"><nodes>
<cpt id="A"><state id="a0" /><state id="a1" /><state id="a2" /><probabilities>0.5 0.25 0.25</probabilities></cpt>
<deterministic id="B"><state id="on" /><state id="off" /><parents>A</parents>
  <resultingstates>off on on</resultingstates></deterministic>
<noisymax id="C"><state id="high" /><state id="low" /><state id="none" /><parents>A B</parents>
  <strengths>1 2 0 0 1</strengths>
  <parameters>0.5 0.3 0.2  0.1 0.2 0.7  0 0 1  0 0.4 0.6  0 0 1  0.1 0 0.9</parameters></noisymax>
<equation id="X" lower="0" upper="9"><definition>X=Normal(1,2)</definition></equation>
<equation id="Y"><parents>X B</parents>
  <definition>Y=If(B="on", -X/4, 2^3) + Normal(0,3) - 2*Normal(B,2)</definition></equation>
</nodes><extensions><genie version="1.0" name="Test" /></extensions></smile>
"""

DSC_SAMPLE = r"""belief network "test"  // a comment
properties { type COST = real; }
node A { name : "The \"cause\""; type : discrete[2] = { "a:0", "a=1" }; position : (1, 2); }
node default { type = discrete[3] { "", "", "" }; }
node C { type : discrete [ 2 ] = { "c0", "c1" }; }
node D { type : discrete [ 2 ] = { "no", "yes" }; }
probability ( A ) { 0.25, 0.75; }
probability ( default | A ) { default : 0.5, 0.25, 0.25; (1) : 0, 0, 1; }
probability ( C | A, default ) {
  (0, 0) : 0.1, 0.9;
  (1, 0) : 0.4, 0.6;
  (0, 1) : 0.2, 0.8;
  (1, 1) : 0.5, 0.5;
  (0, 2) : 0.3, 0.7;
  (1, 2) : 0.6, 0.4;
}
probability ( D | A, C ) { function : max; (0, 0) : 0.9, 0.1; (1, 0) : 0.5, 0.5; (0, 1) : 0.2, 0.8; }
"""

XMLBIF_SAMPLE = """<?xml version="1.0"?>
<!DOCTYPE BIF [
  <!ELEMENT BIF ( NETWORK )*> <!ATTLIST VARIABLE TYPE (nature|decision|utility) "nature">
]>
<BIF VERSION="0.3"><NETWORK><NAME>test</NAME>
<VARIABLE><NAME>A</NAME><OUTCOME> &lt;5 </OUTCOME><OUTCOME>是</OUTCOME><PROPERTY>x</PROPERTY></VARIABLE>
<VARIABLE TYPE="nature"><NAME>B</NAME><OUTCOME>b0</OUTCOME><OUTCOME>b1</OUTCOME><OUTCOME>b2</OUTCOME></VARIABLE>
<VARIABLE TYPE="nature"><NAME>C</NAME><OUTCOME>c0</OUTCOME><OUTCOME>c1</OUTCOME></VARIABLE>
<DEFINITION><FOR>C</FOR><GIVEN>A</GIVEN><GIVEN>B</GIVEN>
  <TABLE>0.1 0.9 0.2 0.8 0.3 0.7 <!-- a comment --> 0.4 0.6 0.5 0.5 0.6 0.4</TABLE></DEFINITION>
<DEFINITION><FOR>A</FOR><TABLE>0.25 0.75</TABLE></DEFINITION>
<DEFINITION><FOR>B</FOR><TABLE>.3333 .3333 .3333</TABLE></DEFINITION>
</NETWORK></BIF>
"""

SAMPLES_BY_SUFFIX = {".net": [NET_SAMPLE], ".xdsl": [XDSL_SAMPLE], ".dsc": [DSC_SAMPLE], ".xmlbif": [XMLBIF_SAMPLE]}
